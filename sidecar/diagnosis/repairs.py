"""The changes that calibration can make to a model's own copy."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sidecar.diagnosis import batchnorm
from sidecar.diagnosis.graph import Graph, Node
from sidecar.diagnosis.moments import Moments, rms
from sidecar.diagnosis.sample import count
from sidecar.diagnosis.subject import Subject, copied
from sidecar.diagnosis.weights import scale, tensor_of
from sidecar.loading import Batch
from sidecar.probe import Site

_WARM_UP_ROWS, _MANY_ROWS = 32, 512


@dataclass(frozen=True, slots=True)
class Change:
    layer: str
    action: str
    """rescaled, re-estimated or reinitialised."""
    reason: str
    factor: float | None = None
    bias_factor: float | None = None


@dataclass
class Workshop:
    subject: Subject
    batches: list[Batch]
    """The rows to fit on."""
    changes: list[Change] = field(default_factory=list)

    @property
    def stale_limit(self) -> float:
        """A few rows of one kind differ from any running statistics, so they need more of a mismatch."""
        return 0.15 if count(self.batches) >= _MANY_ROWS else batchnorm.LIMIT

    def rescale(self, node: Node, factor: float, reason: str, bias_factor: float | None = None) -> None:
        """By default the bias is scaled only if it would otherwise outweigh the rest of the output."""
        if (owner := node.scaled_by) is None or not 0 < factor < math.inf:
            return
        if (bias := tensor_of(owner, "bias")) is None or not bias.any():
            bias_factor = 1.0
        elif bias_factor is None:
            bias_factor = factor if factor < 1 and rms(bias) > factor * node.output.std else 1.0
        scale(owner, "weight", factor)
        scale(owner, "bias", bias_factor)
        self.changes.append(Change(node.name, "rescaled", reason, factor, bias_factor))

    def level(self, nodes: list[Node], reason: str, carry_bias: bool) -> None:
        """Give each of these layers unit variance, in one pass that goes on from each corrected output.

        With `carry_bias`, a bias takes all the factors so far, which leaves a ReLU net's predictions as they were.
        """
        waiting, carried = {node.name: node for node in nodes}, 1.0
        batch = copied(max(self.batches, key=lambda batch: batch.rows))
        reader = self.subject.reader(batch)

        def correct(site: Site, inputs: tuple[Any, ...], output: Tensor) -> Tensor | None:
            nonlocal carried
            moments = Moments()
            moments.add(*reader.layer(site, output))
            if (node := waiting.pop(site.name, None)) is None or site.module is None or len(node.matrices) > 1:
                return None
            bias = bias_of(node, moments)
            if carry_bias:
                moments.means = moments.means + bias * (carried - 1)
            factor = 1 / moments.std if carry_bias and moments.std else weight_factor(moments, bias, 1.0)
            if not 0 < factor < math.inf:
                return None
            carried *= factor
            self.rescale(node, factor, reason, carried if carry_bias else 1.0)
            return site.module.forward(*inputs)

        self.subject.run(batch, correct)

    def reestimate(self, graph: Graph, first: Node) -> None:
        """Replace the running statistics of this BatchNorm, and of any other that is stale once it is right."""
        fits = {fit.node.name: fit for fit in batchnorm.fits(graph)}
        # Statistics go stale together, so one stale layer lowers the bar for the rest, if there are rows enough.
        limit = self.stale_limit / 5 if count(self.batches) >= _MANY_ROWS else self.stale_limit
        saved = {name: [values.clone() for values in _running(fit.node)] for name, fit in fits.items()}
        stale = []
        for name, moments in self._stream([fit.node for fit in fits.values()], warm_up=0).items():
            node = fits[name].node
            estimated = [values.clone() for values in _running(node)]
            _set_running(node, *saved[name])
            if (fit := batchnorm.fit(node, moments)) and (node is first or not fit.mismatch() <= limit):
                _set_running(node, *estimated)
                stale.append(node)
                reason = f"its running statistics were {fit.mismatch():.2g} stds from the data"
                self.changes.append(Change(name, "re-estimated", reason))
        self._stream(stale, _WARM_UP_ROWS)

    def _stream(self, nodes: list[Node], warm_up: int) -> dict[str, Moments]:
        """One pass in which each layer normalises by all that it has seen so far, so the batch size does not matter."""
        named, seen, rows = {node.name: node for node in nodes}, {node.name: Moments() for node in nodes}, 0
        for batch in map(copied, self.batches):
            reader, rows = self.subject.reader(batch), rows + batch.rows
            settled = rows >= min(warm_up, count(self.batches))

            def follow(
                site: Site, inputs: tuple[Any, ...], output: Tensor, reader: Any = reader, settled: bool = settled
            ) -> Tensor | None:
                reader.layer(site, output)
                if (node := named.get(site.name.partition("#")[0])) is None or site.module is None:
                    return None
                moments = seen[node.name]
                moments.add(*reader.beside(site, inputs[0]))
                if settled:
                    _set_running(node, moments.means, moments.variances)
                return site.module.forward(*inputs)

            self.subject.run(batch, follow)
        return seen


def _running(node: Node) -> list[Tensor]:
    return [getattr(node.module, name) for name in ("running_mean", "running_var")]


def _set_running(node: Node, *statistics: Tensor) -> None:
    for buffer, values in zip(_running(node), statistics, strict=True):
        buffer.copy_(values)


def bias_of(node: Node, moments: Moments) -> Tensor:
    """[channels] in float64; zeros if the layer has none."""
    bias = tensor_of(node.scaled_by, "bias")
    return bias.cpu().double() if bias is not None and bias.shape == moments.means.shape else 0 * moments.means


def weight_factor(moments: Moments, bias: Tensor, std: float) -> float:
    """The factor on a layer's weights alone that gives its output this std; NaN if the bias rules that out."""
    own = moments.means - bias
    own, bias = own - own.mean(), bias - bias.mean()
    a, b = (moments.variances + own.square()).mean().item(), (own * bias).mean().item()
    discriminant = b * b - a * (bias.square().mean().item() - std * std)
    return (math.sqrt(discriminant) - b) / a if a > 0 and discriminant >= 0 else math.nan

"""Estimating BatchNorm's running statistics again."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidecar.diagnosis import batchnorm
from sidecar.diagnosis.graph import Graph, Node
from sidecar.diagnosis.moments import Moments, fold
from sidecar.diagnosis.reader import Reader
from sidecar.diagnosis.repairs import Change, Workshop, bias_of, weight_factor
from sidecar.diagnosis.sample import count
from sidecar.diagnosis.subject import copied
from sidecar.diagnosis.weights import tensor_of
from sidecar.probe import Site

_WARM_UP_ROWS, _MANY_ROWS = 32, 512
# Running statistics trail the weights in training, so a healthy layer's output is a little off its ideal.
_MOST_SHIFT, _MOST_FACTOR = 0.3, 1.3

Targets = Mapping[str, tuple[float, float]]
"""By layer: the mean and std that its output has in the baseline."""


def stale_limit(shop: Workshop) -> float:
    """A few rows of one kind differ from any running statistics, so they need more of a mismatch."""
    return 0.15 if count(shop.batches) >= _MANY_ROWS else batchnorm.LIMIT


def reestimate(shop: Workshop, graph: Graph, first: Node, targets: Targets) -> None:
    """Replace the running statistics of this BatchNorm, and of any other that is stale once it is right."""
    nodes = [fit.node for fit in batchnorm.fits(graph)]
    saved = {node: [values.clone() for values in _running(node)] for node in nodes}
    stale = []
    for node, moments in _stream(shop, nodes, targets, warm_up=0).items():
        estimated = [values.clone() for values in _running(node)]
        _set_running(node, *saved[node])
        fit = batchnorm.fit(node, moments)
        if fit and (node is first or _is_stale(shop, fit, moments, targets.get(node.name))):
            _set_running(node, *estimated)
            stale.append(node)
            reason = f"its running statistics were {fit.mismatch():.2g} stds from the data"
            shop.changes.append(Change(node.name, "re-estimated", reason))
    _stream(shop, stale, targets, _WARM_UP_ROWS)


def _is_stale(shop: Workshop, fit: batchnorm.Fit, moments: Moments, target: tuple[float, float] | None) -> bool:
    rows = count(shop.batches)
    if not fit.mismatch() <= batchnorm.LIMIT:
        return True
    if rows < _MANY_ROWS:
        return False
    if target is None:
        # Statistics go stale together, so one stale layer lowers the bar for the rest.
        return fit.mismatch() > stale_limit(shop) / 5
    output = _output(fit.node, moments, (fit.means - fit.running_means) / fit.running_stds, fit.stds / fit.running_stds)
    return math.hypot(output.mean - target[0], output.std - target[1]) > target[1] / math.sqrt(rows)


def _output(node: Node, given: Moments, means: Tensor | float, stds: Tensor | float) -> Moments:
    """What the layer gives when its normalised channels have these means and stds."""
    weight = tensor_of(node.module, "weight")
    weight = torch.ones_like(given.means) if weight is None else weight.cpu().double()
    return Moments(given.count, weight * means + bias_of(node, given), (weight * stds).square())


def _aimed(node: Node, given: Moments, target: tuple[float, float] | None) -> tuple[Tensor, Tensor]:
    """The data's means and variances, moved all alike so that the layer's output meets the target."""
    if target is None:
        return given.means, given.variances
    ideal = _output(node, given, 0.0, 1.0)
    slope = _output(node, given, 1.0, 1.0).mean - ideal.mean
    shift = (target[0] - ideal.mean) / slope if abs(target[0] - ideal.mean) < _MOST_SHIFT * abs(slope) else 0.0
    shifted = _output(node, given, shift, 1.0)
    factor = weight_factor(shifted, shifted.means, target[1])
    variances = given.variances / factor**2 if fold(factor) < _MOST_FACTOR else given.variances
    return given.means - shift * variances.sqrt(), variances


def _stream(shop: Workshop, nodes: list[Node], targets: Targets, warm_up: int) -> dict[Node, Moments]:
    """One pass in which each layer normalises by all that it has seen so far, so the batch size does not matter."""
    named, seen, rows = {node.name: node for node in nodes}, {node: Moments() for node in nodes}, 0

    def follow(reader: Reader, site: Site, inputs: tuple[Any, ...], output: Tensor) -> Tensor | None:
        reader.layer(site, output)
        if (node := named.get(site.name.partition("#")[0])) is None or site.module is None:
            return None
        seen[node].add(*reader.beside(site, inputs[0]))
        if rows >= min(warm_up, count(shop.batches)):
            _set_running(node, *_aimed(node, seen[node], targets.get(node.name)))
        return site.module.forward(*inputs)

    for batch in map(copied, shop.batches):
        rows += batch.rows
        shop.subject.run(batch, partial(follow, shop.subject.reader(batch)))
    return seen


def _running(node: Node) -> list[Tensor]:
    return [getattr(node.module, name) for name in ("running_mean", "running_var")]


def _set_running(node: Node, *statistics: Tensor) -> None:
    for buffer, values in zip(_running(node), statistics, strict=True):
        buffer.copy_(values)

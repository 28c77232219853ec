"""Reduces the tensors of one call as they appear."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from sidecar.kernels import Sheet, View, new_sheet
from sidecar.kernels.transfer import Stopwatch
from sidecar.probe import scores, summaries
from sidecar.probe.call import MOST_ENDS, Call, named_tensors
from sidecar.probe.geometry import Plan, make_plan
from sidecar.probe.sites import Catalog, Site
from sidecar.probe.summaries import Summaries
from sidecar.probe.tensors import readable


class Recording:
    """A consumer of layers. Its own errors go to `on_error`, and never into the model's call."""

    def __init__(
        self,
        catalog: Catalog,
        call: Call,
        capacity: tuple[int, int],
        on_error: Callable[[Exception], None],
        *,
        wait: bool,
        timed: bool,
    ) -> None:
        """`capacity` is the rows and slots to expect. With `timed`, each reduction is timed on its device."""
        self.catalog, self.call, self.capacity, self.on_error, self.wait = catalog, call, capacity, on_error, wait
        self.plans: list[Plan] = []
        """One for each row of the sheets."""
        self.slots = 0
        self.sheets: dict[torch.device, Sheet] = {}
        self.summaries = Summaries()
        self.classes = 0
        self.per_sample_scores = False
        self.unreadable: list[str] = []
        self.seconds = 0.0
        self.laps: list[Stopwatch] | None = [] if timed else None
        self._history: list[Plan] = []
        self._time_major = call.axis == 1
        self._hidden: tuple[Any, Plan] | None = None
        self._last_address = 0

    def __call__(self, site: Site, inputs: tuple[Any, ...], tensor: Tensor) -> None:
        started = perf_counter()
        try:
            plan = self._reduce(site, tensor)
            if plan is not None and site.traits.linear and inputs and plan.sample_axis is not None:
                self._hidden = inputs[0], plan
        except Exception as error:
            self.on_error(error)
        self.seconds += perf_counter() - started

    def begin(self) -> None:
        """Read the inputs now, since the model may overwrite them."""
        call = self.call
        for salt, (name, tensor) in enumerate(call.inputs.items()):
            plan = self._reduce(self.catalog.end("input", name), tensor)
            x = readable(tensor) if tensor.is_floating_point() or tensor.is_quantized else tensor
            if plan is None or x is None or not plan.layer.tied:
                continue
            x, mask = _by_sample(x, plan), self._leading_mask(plan, x)
            self.summaries.add(f"key:{name}", summaries.row_keys, salt, x, mask)
            if (x.is_floating_point() or x.dtype == torch.uint8) and (mask is None or x.dim() == 3):
                self.summaries.add(f"input:{name}", summaries.sketch_rows, f"input:{name}", x, mask)
        self.summaries.forget()

    def end(self, output: Any, output_kind: str) -> None:
        last = self._history[-1] if self._history and self._history[-1].site.role == "layer" else None
        address = self._last_address
        outputs: dict[str, Tensor] = {}
        plans: dict[str, Plan] = {}
        for name, tensor in list(named_tensors("output", output).items())[:MOST_ENDS]:
            if tensor.is_floating_point() and name != "loss":
                plan = self._reduce(self.catalog.end("output", name), tensor)
                if plan is not None and plan.layer.tied and (x := readable(tensor)) is not None:
                    outputs[name], plans[name] = _by_sample(x, plan), plan
        if self.call.seen is not None:
            self.summaries.add("lengths", summaries.lengths, None, self.call.seen)
        if self._hidden is not None and type(hidden := self._hidden[0]) is Tensor and hidden.is_floating_point():
            self._sketch("hidden", hidden.reshape(*self._hidden[1].shape[:-1], -1), self._hidden[1])
        self._hidden = None
        if outputs:
            self._score(outputs, plans, output_kind, last, address)
        self.summaries.forget()

    def _score(
        self, outputs: Mapping[str, Tensor], plans: Mapping[str, Plan], kind: str, last: Plan | None, address: int
    ) -> None:
        after_sigmoid = last is not None and last.site.kind == "Sigmoid"
        name = scores.find_scores(outputs, kind, after_sigmoid)
        main = name or next(iter(outputs))
        x = outputs[main]
        if x.dim() <= 2 or name is None:
            self.summaries.add("output", summaries.sketch_rows, "output", *self._sketchable(x, plans[main]))
        if name is None:
            return
        form = "unknown" if kind == "auto" else kind
        if last is not None and x.data_ptr() == address and kind != "logits":
            form = "sigmoid" if after_sigmoid else "logits" if last.site.traits.linear and kind == "auto" else form
        if form == "unknown" and name == "logits":
            form = "logits"
        mask = self._leading_mask(plans[name], x) if x.dim() == 3 else None
        # A segmentation's classes come first; a sequence's come last.
        x = x.flatten(2).transpose(1, 2) if x.dim() > 3 else x if x.dim() == 3 else x.reshape(len(x), 1, -1)
        self.classes = 2 if form == "sigmoid" else max(2, x.shape[2])
        self.per_sample_scores = outputs[name].dim() <= 2
        self.summaries.add("scores", scores.summarise, form, x, mask)

    def _sketch(self, name: str, tensor: Tensor, plan: Plan) -> None:
        self.summaries.add(name, summaries.sketch_rows, name, *self._sketchable(_by_sample(tensor, plan), plan))

    def _sketchable(self, x: Tensor, plan: Plan) -> tuple[Tensor, Tensor | None]:
        return (x, self._leading_mask(plan, x)) if x.dim() == 3 else (x, None) if x.dim() > 1 else (x[:, None], None)

    def _leading_mask(self, plan: Plan, x: Tensor) -> Tensor | None:
        """The plan's mask, if it lies along the axis that follows the samples."""
        if plan.mask is None or plan.sample_axis is None or plan.mask_axes != (1 - plan.sample_axis,):
            return None
        return getattr(self.call, plan.mask).to(x.device, non_blocking=not x.is_cpu)

    def _reduce(self, site: Site, tensor: Tensor) -> Plan | None:
        plan: Plan | None = site.plan
        source = tensor.dtype
        ordinary = plan is not None and type(tensor) is Tensor and not tensor.is_nested
        if not ordinary or plan.key != (tensor.shape, tensor.stride(), source, source, self.call.context):  # type: ignore[union-attr]
            if (plain := readable(tensor)) is None:
                self.unreadable += [site.name] * site.watched
                return None
            if not plain.numel():
                return None
            tensor = plain
            key = tensor.shape, tensor.stride(), tensor.dtype, source, self.call.context
            if plan is None or plan.key != key:
                time_major = self._time_major or any(seen.sample_axis == 1 for seen in self._history[-1:])
                plan = site.plan = make_plan(site, key, self.call, self._history, time_major)
        assert plan is not None
        self._history.append(plan)
        self._last_address = tensor.data_ptr()
        if not site.watched:
            return plan
        device = tensor.device
        sheet = self.sheets.get(device)
        if sheet is None:
            sheet = self.sheets[device] = new_sheet(device, self.call.samples, *self.capacity, self.wait)
        lap = None if self.laps is None else Stopwatch(device)
        view, mask = plan.view, None
        if view is None:
            tensor = plan.rearrange(tensor)
            view = View.of(tensor)
        if plan.mask:
            mask = plan.spread(getattr(self.call, plan.mask).to(device, non_blocking=not tensor.is_cpu))
        sheet.add(len(self.plans), self.slots, tensor, view, mask, plan.flat)
        if lap and self.laps is not None:
            self.laps.append(lap.stop())
        self.plans.append(plan)
        self.slots += plan.slots
        return plan


def _by_sample(tensor: Tensor, plan: Plan) -> Tensor:
    """The tensor with its samples on the first axis."""
    if tensor.shape != plan.shape and tensor.dim() < len(plan.shape):
        tensor = tensor.reshape(plan.shape)
    return tensor if plan.sample_axis == 0 else tensor[None] if plan.sample_axis is None else tensor.transpose(0, 1)

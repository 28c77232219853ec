"""What a call's arguments say: its samples, its padding, and whether it continues a KV cache."""

import inspect
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, jit, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from sidecar.kernels.transfer import upload
from sidecar.probe.shadow import unwrap

MOST_ENDS = 16
"""Inputs, or outputs, that are watched."""

_ROLES = {
    "cache": r"past_key_values?|past|\w*cache\w*|mems",
    "ignored": r"\w*(position_ids|token_type_ids|labels?|causal\w*)|encoder_outputs|(src|tgt|memory|attn|head)_mask",
    "padded": r"\w*pad\w*",
    "attended": r"\w*(attention|input)_mask",
    "mask": r"\w*mask\w*",
}


@lru_cache(1024)
def _role(name: str) -> str:
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name)), "input")


class Signature:
    """How a model is called. `batch_axis` is corrected when a layer shows that it is wrong."""

    def __init__(self, model: nn.Module) -> None:
        model = unwrap(model.module if isinstance(model, nn.DataParallel) else model)
        if isinstance(model, jit.ScriptModule):
            self.names = [argument.name for argument in model._c._get_method("forward").schema.arguments[1:]]
        else:
            parameters = inspect.signature(model.forward).parameters.values()
            self.names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.batch_axis: int | None = 0
        """None when a call is one sample with no batch axis."""
        self.settled = False
        # A model that takes no mask marks its padding with its embedding's padding index.
        takes_mask = any(_role(name) in ("padded", "attended", "mask") for name in self.names)
        tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
        self.padding_index = None if takes_mask else next((table.padding_idx for table in tables), None)


def named_tensors(name: str, value: Any) -> dict[str, Tensor]:
    """The tensors in a value or one level inside it. A mapping keeps its keys; a sequence's items are numbered."""
    if isinstance(value, Tensor):
        return {name: value}
    if isinstance(value, PackedSequence):
        return {name: value.data}
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = ((f"{name}_{index}", item) for index, item in enumerate(value[:MOST_ENDS]))
    return {str(key): item for key, item in items if isinstance(item, Tensor)}


class Call:
    __slots__ = ("axis", "context", "decoder_mask", "decoding", "inputs", "length", "mask", "samples", "seen", "sides")

    def __init__(self, signature: Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.axis = signature.batch_axis
        self.inputs: dict[str, Tensor] = {}
        self.mask: Tensor | None = None
        """[samples, length]: the positions to keep."""
        self.decoder_mask: Tensor | None = None
        masks, cached = self._sort(signature.names, args, kwargs)
        self.sides = any(map(_is_decoder, self.inputs))
        """Whether it feeds both an encoder and a decoder."""
        first = next(iter(self.inputs.values()), None)
        shape: tuple[int, ...] = () if first is None else (first.size(0),) if first.is_nested else first.shape
        if self.axis is not None and len(shape) <= self.axis:
            self.axis = 0 if shape else None
        self.samples = 1 if self.axis is None else shape[self.axis]
        self.length: int | None = None
        if first is not None and self.axis is not None and len(shape) > 1:
            tokens = len(shape) == 2 and not first.is_floating_point() and first.element_size() >= 4
            if tokens or (len(shape) == 3 and first.is_floating_point()):
                self.length = shape[1 - self.axis]
            if tokens and signature.padding_index is not None and not masks:
                self.mask = (first != signature.padding_index).movedim(self.axis, 0).contiguous()
        self.seen = self.mask
        """The mask over all positions so far, cached ones included."""
        for name, mask in masks.items():
            self._adopt(name, mask, cached)
        longer = self.seen is not None and self.length is not None and self.seen.shape[1] > self.length
        self.decoding = cached and (self.length == 1 or (longer and not self.sides))
        self._describe()

    def adopt_padding(self, padding: Tensor) -> None:
        """Take a padding mask that the model made itself, if it was given none."""
        if self.mask is None and padding.shape[:1] == (self.samples,):
            self._adopt("padding", padding, cached=False)
            self._describe()

    def _sort(self, names: list[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
        masks, cached = {}, False
        named = [(names[i] if i < len(names) else f"input_{i}", value) for i, value in enumerate(args)]
        for name, value in (*named, *kwargs.items()):
            if (role := _role(name)) == "cache":
                cached |= not (value is None or isinstance(value, bool | Tensor))
            elif isinstance(value, PackedSequence):
                padded, lengths = pad_packed_sequence(value, batch_first=self.axis != 1)
                self.inputs[name] = padded
                masks["attention_mask"] = upload(torch.arange(int(lengths.max())) < lengths[:, None], padded.device)
            elif role != "ignored":
                for key, tensor in named_tensors(name, value).items():
                    role = _role(key)
                    if role == "input" and len(self.inputs) < MOST_ENDS and tensor.dim():
                        self.inputs[key] = tensor
                    elif role in ("padded", "attended", "mask"):
                        masks[key] = tensor
        return masks, cached

    def _adopt(self, name: str, mask: Tensor, cached: bool) -> None:
        if mask.dim() != 2 or mask.is_nested:
            return
        if len(mask) != self.samples:
            if self.axis != 0 or mask.shape != (self.length, self.samples):
                return
            # The inputs are time-major.
            self.axis, self.samples, self.length = 1, len(mask), self.samples
        keep = mask != 0 if _role(name) == "attended" else mask == 0
        if _role(name) == "mask":
            # A bare mask may mean either; the first position is never padding.
            keep = keep == keep[:, :1]
        side = "decoder_mask" if _is_decoder(name) else "mask"
        if getattr(self, side) is None:
            if side == "mask":
                self.seen = keep
            if cached and self.length and (side == "decoder_mask" or not self.sides):
                keep = keep[:, -self.length :]
            setattr(self, side, keep.contiguous())

    def _describe(self) -> None:
        widths = [None if mask is None else mask.shape[1] for mask in (self.mask, self.decoder_mask)]
        self.context = self.samples, self.length, self.axis, self.sides, *widths
        """All that a layer's plan depends on, besides the layer's own tensor."""


def _is_decoder(name: str) -> bool:
    return name.startswith(("decoder_", "tgt"))

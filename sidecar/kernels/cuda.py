"""Choosing, compiling and launching the Triton kernels.

A kernel is compiled for a Variant, of which there are few, and never for a shape.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource

from sidecar.kernels import triton_kernels
from sidecar.kernels.compiler import Compiler
from sidecar.kernels.contract import FIELDS, Flat, View
from sidecar.kernels.sheet import Sheet
from sidecar.kernels.transfer import beside_capture

_TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_PROGRAMS = 8192
_REGISTERS = 168
_SCRATCH = 1 << 18
_ALARM_BLOCK = 4096
_FLOAT32_MIN = torch.finfo(torch.float32).min


class Tile(NamedTuple):
    rows: int
    channels: int
    positions: int
    across: bool


_TILES = {
    "vector": Tile(4, 256, 1, True),
    "last": Tile(8, 64, 4, False),
    "short": Tile(4, 4, 64, True),
    "medium": Tile(8, 8, 32, False),
    "long": Tile(8, 1, 256, False),
}


class Variant(NamedTuple):
    dtype: torch.dtype
    constants: tuple[Any, ...]
    """The kernel's compile-time arguments, in order."""
    kernel: str = "reduce"
    aligned: bool = False


class Launch(NamedTuple):
    variant: Variant
    programs: int
    scratch: int
    arguments: tuple[Any, ...]


@lru_cache(8192)
def plan_launch(view: View, dtype: torch.dtype, masked: bool, activation: bool, aligned: bool) -> Launch:
    samples, width, positions, sample_stride, channel_stride, position_stride = view
    if positions > 1 and position_stride == 1:
        name = "short" if positions <= 64 else "medium" if positions < 2048 and width >= 8 else "long"
        unit, multiples = "position", (positions, channel_stride * (width > 1))
    else:
        name, unit = "vector" if positions == 1 else "last", "channel" if channel_stride == 1 else "none"
        multiples = width, position_stride * (positions > 1)
    common = math.gcd(8, sample_stride * (samples > 1), *multiples)
    align = common if aligned and unit != "none" and common >= 4 else 1
    tile = _TILES[name]

    blocks, step = triton.cdiv(width, tile.channels), tile.rows * tile.positions
    run = triton.cdiv(samples * blocks, _PROGRAMS)
    run = triton.cdiv(run, tile.rows) * tile.rows if tile.across else run
    run = run if tile.positions == 1 else min(run, triton_kernels.MARKED_SAMPLES.value)
    programs = blocks * triton.cdiv(samples, run)
    span = step * max(2, triton.cdiv(positions, step * triton.cdiv(_PROGRAMS, programs)))
    splits = triton.cdiv(positions, span)
    scratch = triton.cdiv(samples, run) * width if activation and splits > 1 else 0
    variant = Variant(dtype, (masked, activation, unit, align, *tile), aligned=align > 1)
    return Launch(variant, programs * splits, scratch, (*view, run, span, *variant.constants))


def compile_variant(variant: Variant, target: Any = None) -> Any:
    """For the current device, or for a `triton.backends.compiler.GPUTarget`."""
    function = getattr(triton_kernels, variant.kernel)
    names = function.arg_names
    constants = dict(zip(names[-len(variant.constants) :], variant.constants, strict=True))
    types = {"x": "*" + _TYPES[variant.dtype], "keep": "*u8", "scratch": "*i32", "cell": "*i64", "width": "i32"}
    types |= {"sums": "*fp64", "channels": "*fp64", "lo": "fp32", "hi": "fp32", "floor": "fp32"}
    signature = {name: "constexpr" if name in constants else types.get(name, "i64") for name in names}
    attributes = {(0,): [["tt.divisibility", 16]]} if variant.aligned else {}
    options = {"num_warps": 1 if variant.kernel == "reduce" else 4, "num_stages": 1, "maxnreg": _REGISTERS}
    return triton.compile(ASTSource(function, signature, constants, attributes), target, options)


def _build(key: tuple[Variant, int]) -> Any:
    with beside_capture(), torch.cuda.device(key[1]):
        torch.cuda.current_stream().query()  # gives this thread the device's context
        kernel = compile_variant(key[0])
        kernel[1, 1, 1]  # loads it, and builds its launcher
        return kernel


compiler = Compiler(_build)


def _launch(variant: Variant, programs: int, wait: bool, x: Tensor, *arguments: Any) -> bool:
    if not x.is_cuda:  # Triton's interpreter
        getattr(triton_kernels, variant.kernel)[programs,](x, *arguments)
        return True
    device = x.get_device()
    if (kernel := compiler.get((variant, device), wait)) is None:
        return False
    previous = torch.cuda._exchange_device(device)
    try:
        kernel[programs, 1, 1](x, *arguments, stream=torch._C._cuda_getCurrentRawStream(device))
    finally:
        torch.cuda._maybe_exchange_device(previous)
    return True


class CudaSheet(Sheet):
    _scratch: Tensor | None = None
    _scratch_used = 0

    def _fused(self, row: int, slot: int, tensor: Tensor, view: View, mask: Tensor | None, flat: Flat) -> bool:
        if tensor.dtype not in _TYPES:
            return False
        launch = plan_launch(view, tensor.dtype, mask is not None, flat is not None, tensor.data_ptr() % 16 == 0)
        offset = self._reserve(launch.scratch) if launch.scratch or self._scratch is None else 0
        keep = self._scratch if mask is None else mask
        return _launch(
            launch.variant,
            launch.programs,
            self.wait,
            tensor,
            *(keep, self.sums, self.channels, self._scratch),
            *(row * self.samples * FIELDS, slot, self.slots, offset),
            *(flat or (0.0, 0.0)),
            *launch.arguments,
        )

    def _reserve(self, count: int) -> int:
        """The offset of `count` zeroed integers. One allocation serves many layers."""
        if self._scratch is None or self._scratch_used + count > len(self._scratch):
            self._scratch = torch.zeros(max(count, _SCRATCH), dtype=torch.int32, device=self.device)
            self._scratch_used = 0
        self._scratch_used += count
        return self._scratch_used - count


_ALARMS = {dtype: Variant(dtype, (_ALARM_BLOCK,), "alarm") for dtype in _TYPES}


def sound_alarm(x: Tensor, maskable: bool, call: int, cell: Tensor) -> bool:
    """Returns False if this dtype has no kernel, or none yet."""
    count, floor = x.numel(), -math.inf if maskable else _FLOAT32_MIN
    variant, programs = _ALARMS.get(x.dtype), -(-count // _ALARM_BLOCK)
    return variant is not None and _launch(variant, programs, False, x, cell, count, floor, call, _ALARM_BLOCK)

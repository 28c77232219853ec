"""The fused CPU kernel. It reads a tensor from memory once, in blocks that stay in the core's cache."""

import contextlib
import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit, types

from sidecar.kernels.compiler import Compiler
from sidecar.kernels.contract import MOST_CANCELLATION, S1, S2, SHIFT, SMALLEST_SPREAD, Flat, View
from sidecar.kernels.intrinsics import LANES, TAGS, add32, extremes, greater, kept, lesser, read, real
from sidecar.records.observation import COUNT, FIRED, FLAT, HIGH, LOW

_BLOCK = 4096
# Full fastmath would assume that there is no NaN, and finding them is the point.
_INLINE: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "forceinline": True}
_inner = njit(fastmath={"reassoc", "nsz", "contract"}, **_INLINE)


@njit(fastmath={"nsz"}, **_INLINE)
def _offset(value: Any, shift: Any) -> Any:
    # Kept from the reassociating callers, which would be free to subtract the shift after summing.
    return value - shift


@_inner
def _moments(tag: Any, x: int, start: int, count: int, shift: Any, flat: bool, lo: Any, hi: Any, so_far: Any) -> Any:
    """Add a dense run of values to `so_far`: the count, the sums about `shift`, and the flat count."""
    seen, sum1, sum2, flats = so_far
    for block in range(start, start + count, _BLOCK):
        size = min(_BLOCK, start + count - block)
        s1 = s2 = real(tag, 0)
        in_flat = np.int32(0)
        if flat:
            for i in range(size):
                value = read(tag, x, block + i)
                offset = _offset(value, shift)
                s1 += offset
                s2 += offset * offset
                in_flat = add32(in_flat, (value <= lo) | (value >= hi))
        else:
            for i in range(size):
                offset = _offset(read(tag, x, block + i), shift)
                s1 += offset
                s2 += offset * offset
        sum1, sum2, flats = sum1 + s1, sum2 + s2, flats + in_flat
    return seen + count, sum1, sum2, flats


@_inner
def _widen(tag: Any, x: int, start: int, rows: int, stride: int, low: Any, high: Any) -> None:
    """Stretch each channel's range over up to four rows, whose channels are adjacent."""
    second, third, fourth = min(1, rows - 1) * stride, min(2, rows - 1) * stride, (rows - 1) * stride
    for c in range(len(low)):
        a, b = read(tag, x, start + c), read(tag, x, start + second + c)
        d, e = read(tag, x, start + third + c), read(tag, x, start + fourth + c)
        low[c] = lesser(lesser(lesser(a, b), lesser(d, e)), low[c])
        high[c] = greater(greater(greater(a, b), greater(d, e)), high[c])


@_inner
def _count_fired(tag: Any, x: int, start: int, rows: int, stride: int, lo: Any, hi: Any, fired: Any) -> None:
    """For up to four samples of one position each."""
    for first in range(0, rows, 2):
        upper, lower = start + first * stride, start + min(first + 1, rows - 1) * stride
        one, other, zero = real(tag, 1), real(tag, first + 1 < rows), real(tag, 0)
        for c in range(len(fired)):
            a, b = read(tag, x, upper + c), read(tag, x, lower + c)
            fired[c] += (one if (a > lo) & (a < hi) else zero) + (other if (b > lo) & (b < hi) else zero)


@_inner
def _median(a: Any, b: Any, c: Any) -> Any:
    return max(min(a, b), min(max(a, b), c))


def _reduce(
    tag: Any,
    samples: int,
    width: int,
    positions: int,
    sample_stride: int,
    channel_stride: int,
    position_stride: int,
    flat: bool,
    flat_low: float,
    flat_high: float,
    x: int,
    mask: int,
    sums: Any,
    row: int,
    channels: Any,
    slot: int,
) -> bool:
    """Each sample must be dense: see `bind`. Returns False where float32 sums will not do, as for any NaN."""
    lo, hi, inf = real(tag, flat_low), real(tag, flat_high), real(tag, math.inf)
    scratch = np.full((5, width), inf)
    low, high, fired, sample_low, sample_high = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    for c in range(width):
        high[c], fired[c], sample_high[c] = -inf, 0, -inf
    squares = 0.0
    for s in range(samples):
        base, first, totals = s * sample_stride, 0, (0, 0.0, 0.0, 0)
        while mask and first < positions and not kept(mask, s * positions + first):
            first += 1
        if first == positions:
            continue
        start = base + first * position_stride
        span = width if mask else width * positions
        shift = _median(read(tag, x, start), read(tag, x, start + span // 2), read(tag, x, start + span - 1))
        if positions == 1:
            totals = _moments(tag, x, base, width, shift, flat, lo, hi, totals)
            if s % 4 == 3 or s == samples - 1 or mask:
                rows = 1 if mask else s % 4 + 1
                top = base - (rows - 1) * sample_stride
                _widen(tag, x, top, rows, sample_stride, low, high)
                if flat:
                    _count_fired(tag, x, top, rows, sample_stride, lo, hi, fired)
        else:
            if position_stride == 1 and positions >= LANES and not mask:
                group = max(1, _BLOCK // positions)
                for c0 in range(0, width, group):
                    rows = min(group, width - c0)
                    totals = _moments(tag, x, base + c0 * positions, rows * positions, shift, flat, lo, hi, totals)
                    for c in range(c0, c0 + rows):
                        sample_low[c], sample_high[c] = extremes(tag, x, base + c * positions, positions)
            else:
                p, group = first, max(4, _BLOCK // width // 4 * 4)
                while p < positions:
                    rows = 0
                    while rows < group and p + rows < positions and (not mask or kept(mask, s * positions + p + rows)):
                        rows += 1
                    totals = _moments(tag, x, base + p * width, rows * width, shift, flat, lo, hi, totals)
                    for r in range(0, rows, 4):
                        _widen(tag, x, base + (p + r) * width, min(4, rows - r), width, sample_low, sample_high)
                    p += max(rows, 1)
            for c in range(width):
                low[c], high[c] = lesser(sample_low[c], low[c]), greater(sample_high[c], high[c])
                fired[c] += real(tag, flat & (sample_high[c] > lo) & (sample_low[c] < hi))
                sample_low[c], sample_high[c] = inf, -inf
        count, s1, s2, in_flat = totals
        if not (s2 < math.inf and count * s2 <= MOST_CANCELLATION * (count * s2 - s1 * s1)):
            return False
        sums[row, s, COUNT], sums[row, s, S1], sums[row, s, S2] = count, s1, s2
        sums[row, s, FLAT], sums[row, s, SHIFT] = in_flat, shift
        squares += s2
    for field, values in ((LOW, low), (HIGH, high), (FIRED, fired)):
        target = channels[field, slot:]
        for c in range(width):
            target[c] = values[c]
    if squares < SMALLEST_SPREAD**2 * samples * width * positions:
        # Either the tensor is constant, or its squares vanished.
        for c in range(width):
            if low[c] != high[c] or low[c] != low[0]:
                return squares == 0 and width * positions == 1
    return True


def _any_bad(tag: Any, x: int, count: int) -> bool:
    """Whether a dense tensor holds NaN or infinity."""
    bad, inf = False, real(tag, math.inf)
    for i in range(count):
        bad |= not abs(read(tag, x, i)) < inf
    return bad


class Kernels(NamedTuple):
    reduce: Callable[..., bool]
    any_bad: Callable[..., bool]


@lru_cache(8192)
def bind(reduce: Callable[..., bool], view: View, flat: Flat, masked: bool) -> Callable[..., bool] | None:
    """The kernel for one view. None unless each sample is dense, as [position, channel] or [channel, position]."""
    _, width, positions, _, channel_stride, position_stride = view
    last = (width == 1 or channel_stride == 1) and (positions == 1 or position_stride == width)
    first = not masked and positions >= LANES and position_stride == 1 and channel_stride == positions
    return partial(reduce, 0, *view, flat is not None, *(flat or (0.0, 0.0))) if last or first else None


def _compile(function: Callable[..., bool], *arguments: Any, nogil: bool) -> Callable[..., bool]:
    dispatcher = njit(nogil=nogil, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        dispatcher.enable_caching()
    # The entry point skips numba's type dispatch, which costs more than a small layer's reduction.
    return dispatcher.compile(arguments)


def _build(dtype: torch.dtype) -> Kernels:
    tag, integer, number = TAGS[dtype], types.int64, types.float64
    buffers = integer, integer, number[:, :, ::1], integer, number[:, ::1], integer
    return Kernels(
        _compile(_reduce, tag, *[integer] * 6, types.boolean, number, number, *buffers, nogil=True),
        _compile(_any_bad, tag, integer, integer, nogil=False),
    )


compiler = Compiler(_build)

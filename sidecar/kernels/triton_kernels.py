# mypy: disable-error-code="no-untyped-def, arg-type, assignment, var-annotated"
# Triton reads annotations as part of a kernel's signature, so only compile-time constants carry one.
"""The fused CUDA kernel, in Triton.

One warp takes a block of channels, a run of samples and a span of positions, in tiles of [BC, BP]. It loads R tiles
at a time, to keep the memory busy: the next positions of one sample or, when ACROSS, R samples that each fit a tile.
"""

import triton
import triton.language as tl

from sidecar.kernels import contract
from sidecar.records import observation

COUNT, FLAT, NONFINITE = map(tl.constexpr, (observation.COUNT, observation.FLAT, observation.NONFINITE))
LOW, HIGH, FIRED = map(tl.constexpr, (observation.LOW, observation.HIGH, observation.FIRED))
S1, S2, SHIFT = map(tl.constexpr, (contract.S1, contract.S2, contract.SHIFT))
MINUS_INF, FIELDS = tl.constexpr(contract.MINUS_INF), tl.constexpr(contract.FIELDS)
SMALLEST_SQUARE = tl.constexpr(contract.SMALLEST_SPREAD**2)
MOST_CANCELLATION = tl.constexpr(contract.MOST_CANCELLATION)
INF = tl.constexpr(float("inf"))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
MARKED_SAMPLES = tl.constexpr(16)
"""A program marks each of its samples with two bits of an int32: above the lower bound, and under the upper."""


@triton.jit
def _marks(low, high, bit, lo, hi, BP: tl.constexpr):
    if BP == 1:
        # One position decides the sample, so there is nothing to combine: just count.
        return ((high > lo) & (low < hi)).to(tl.int32)
    else:
        return tl.where(high > lo, 1 << bit, 0) + tl.where(low < hi, 1 << (bit + MARKED_SAMPLES), 0)


@triton.jit
def _fired(marks):
    """How many samples have both marks."""
    bits = marks & (marks >> MARKED_SAMPLES) & 0xFFFF
    bits = (bits & 0x5555) + ((bits >> 1) & 0x5555)
    bits = (bits & 0x3333) + ((bits >> 2) & 0x3333)
    bits = (bits & 0x0F0F) + ((bits >> 4) & 0x0F0F)
    return (bits & 0xFF) + (bits >> 8)


@triton.jit
def _least(best, value):
    # The interpreter's minimum passes a NaN on, where the hardware's passes over it.
    return tl.where(value < best, value, best) if INTERPRETED else tl.minimum(best, value)


@triton.jit
def _most(best, value):
    return -_least(-best, -value) if INTERPRETED else tl.maximum(best, value)


@triton.jit
def _shift(pointer, keep, wanted, MASKED: tl.constexpr):
    if MASKED:
        wanted &= tl.load(keep, wanted, other=0) != 0
    value = tl.load(pointer, wanted, other=0.0).to(tl.float32)
    return tl.where(tl.abs(value) < INF, value, 0.0)


@triton.jit
def _sweep(
    pointers, strides, bounds, sample, bit,
    MASKED: tl.constexpr, ACTIVATION: tl.constexpr, R: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr,
    ACROSS: tl.constexpr, CAREFUL: tl.constexpr,
):  # fmt: skip
    """Reduce one sample, or R of them. Returns [BC, BP] minima, maxima and marks, and whether it succeeded.

    The quick form assumes finite values of ordinary size. Where that fails it adds nothing to the sums, and the
    CAREFUL form, in float64, is run on the same values.
    """
    x, keep, sums = pointers
    sample_stride, channel_stride, position_stride = strides
    last_sample, first_channel, width, start, stop, positions, lo, hi = bounds
    N: tl.constexpr = R if ACROSS else 1
    real: tl.constexpr = tl.float64 if CAREFUL else tl.float32
    lane = tl.arange(0, N)
    samples = sample + lane
    present = samples < last_sample
    x += sample * sample_stride
    keep += sample * positions
    own = first_channel * channel_stride + start * position_stride
    # Sums are taken about a value of this program's own, then moved to the value that the whole sample shares.
    shared_shift = _shift(x + lane * sample_stride, keep + lane * positions, present, MASKED)
    x, keep = x + own, keep + start
    shift = _shift(x + lane * sample_stride, keep + lane * positions, present, MASKED)

    channels, columns = tl.arange(0, BC)[:, None], tl.arange(0, BP)[None, :]
    x += channels * channel_stride + columns * position_stride
    keep += columns
    low, high = tl.full((BC, BP), INF, tl.float32), tl.full((BC, BP), -INF, tl.float32)
    marks, flat = tl.zeros((BC, BP), tl.int32), tl.zeros((BC, BP), tl.int32)
    bad, minus_inf = tl.zeros((BC, BP), tl.int32), tl.zeros((BC, BP), tl.int32)
    s1, s2, seen = tl.zeros((BC, BP), real), tl.zeros((BC, BP), real), tl.zeros((1, BP), tl.int32)
    sum1, sum2, in_flat, count = (
        tl.zeros((N,), real),
        tl.zeros((N,), real),
        tl.zeros((N,), tl.int32),
        tl.zeros((N,), tl.int32),
    )
    left = (stop - start).to(tl.int32)
    while left > 0:
        values, masks = (), ()
        for r in tl.static_range(R):
            kept = (columns < (left if ACROSS else left - r * BP)) & (sample + r * ACROSS < last_sample)
            if MASKED:
                kept &= tl.load(keep + r * (positions if ACROSS else BP), kept, other=0) != 0
            tile = x + r * (sample_stride if ACROSS else BP * position_stride)
            # Absent values are NaN, which minima, maxima and comparisons all pass over.
            values += (tl.load(tile, kept & (channels < width), other=float("nan")),)
            masks += (kept,)
        for r in tl.static_range(R):
            value, kept = values[r].to(tl.float32), masks[r] & (channels < width)
            if CAREFUL:
                finite = tl.abs(value) < INF
                bad += (kept & ~finite).to(tl.int32)
                minus_inf += (value == -INF).to(tl.int32)
                kept, value = finite, tl.where(finite, value, float("nan"))
            mine = lane == r * ACROSS
            offset = tl.where(kept, value.to(real) - tl.sum(tl.where(mine, shift, 0.0), 0).to(real), 0.0)
            is_flat = ((value <= lo) | (value >= hi)).to(tl.int32)
            low, high = _least(low, value), _most(high, value)
            if ACROSS:
                sum1, sum2 = tl.where(mine, tl.sum(offset), sum1), tl.where(mine, tl.sum(offset * offset), sum2)
                in_flat = tl.where(mine, tl.sum(is_flat), in_flat)
                count = tl.where(mine, tl.sum(masks[r].to(tl.int32)), count)
                marks += _marks(value, value, bit + r, lo, hi, BP)
            else:
                s1, s2, flat, seen = s1 + offset, s2 + offset * offset, flat + is_flat, seen + masks[r].to(tl.int32)
        x, keep, left = x + R * BP * position_stride, keep + R * BP, left * 0 if ACROSS else left - R * BP
    if not ACROSS:
        marks = _marks(low, high, bit, lo, hi, BP)
        sum1, sum2, in_flat, count = sum1 + tl.sum(s1), sum2 + tl.sum(s2), in_flat + tl.sum(flat), count + tl.sum(seen)

    sum1, sum2, count = sum1.to(tl.float64), sum2.to(tl.float64), count.to(tl.float64) * tl.minimum(width, BC)
    sums += samples * FIELDS
    ok = True
    if CAREFUL:
        nonfinite = tl.sum(bad).to(tl.float64)
        count -= nonfinite
        tl.atomic_add(sums + NONFINITE, nonfinite, present, sem="relaxed")
        tl.atomic_add(sums + MINUS_INF, tl.sum(minus_inf).to(tl.float64), present, sem="relaxed")
    else:
        sound = (sum2 < INF) & (count * sum2 <= MOST_CANCELLATION * (count * sum2 - sum1 * sum1))
        sound &= (sum2 >= count * SMALLEST_SQUARE) | (sum1 == 0)
        ok = tl.min(sound.to(tl.int32), 0) == 1
        present &= ok
    move = shift.to(tl.float64) - shared_shift.to(tl.float64)
    tl.atomic_add(sums + COUNT, count, present, sem="relaxed")
    tl.atomic_add(sums + S1, sum1 + count * move, present, sem="relaxed")
    tl.atomic_add(sums + S2, sum2 + move * (2 * sum1 + count * move), present, sem="relaxed")
    if ACTIVATION:
        tl.atomic_add(sums + FLAT, in_flat.to(tl.float64), present, sem="relaxed")
    tl.store(sums + SHIFT, shared_shift.to(tl.float64), (samples < last_sample) & (first_channel == 0) & (start == 0))
    return low, high, marks, ok


@triton.jit
def reduce(
    x, keep, sums, channels, scratch, sums_offset, slot, slots, scratch_offset, lo, hi,
    samples, width, positions, sample_stride, channel_stride, position_stride, run, span,
    MASKED: tl.constexpr, ACTIVATION: tl.constexpr, UNIT: tl.constexpr, ALIGN: tl.constexpr,
    R: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    """`run` and `span` are a program's samples and positions.

    UNIT names the axis whose stride is 1. Its size and the other strides are multiples of ALIGN, for vector loads.
    """
    sample_stride = sample_stride.to(tl.int64) // ALIGN * ALIGN
    channel_stride = channel_stride.to(tl.int64) // ALIGN * ALIGN
    position_stride = position_stride.to(tl.int64) // ALIGN * ALIGN
    positions, span = positions.to(tl.int64), span // (R * BP) * (R * BP)
    if UNIT == "channel":
        channel_stride, width = 1, width // ALIGN * ALIGN
    elif UNIT == "position":
        position_stride, positions = 1, positions // ALIGN * ALIGN
    blocks, splits = tl.cdiv(width, BC), tl.cdiv(positions, span).to(tl.int32)
    program = tl.program_id(0)
    first_channel = program % blocks * BC
    start = (program // blocks % splits).to(tl.int64) * span
    chunk = (program // blocks // splits).to(tl.int64)
    first, last = chunk * run, tl.minimum(chunk * run + run, samples)
    pointers, strides = (x, keep, sums + sums_offset), (sample_stride, channel_stride, position_stride)
    bounds = last, first_channel, width - first_channel, start, tl.minimum(start + span, positions), positions, lo, hi

    low, high = tl.full((BC, BP), INF, tl.float32), tl.full((BC, BP), -INF, tl.float32)
    marks = tl.zeros((BC, BP), tl.int32)
    N: tl.constexpr = R if ACROSS else 1
    bit = 0
    while first + bit < last:
        least, most, marked, ok = _sweep(
            pointers, strides, bounds, first + bit, bit, MASKED, ACTIVATION, R, BC, BP, ACROSS, False
        )
        if ok:
            low, high, marks = tl.minimum(low, least), tl.maximum(high, most), marks + marked
        else:
            one = bit
            while one < bit + N:
                least, most, marked, _ = _sweep(
                    pointers, strides, bounds, first + one, one, MASKED, ACTIVATION, 1, BC, BP, False, True
                )
                low, high, marks, one = tl.minimum(low, least), tl.maximum(high, most), marks + marked, one + 1
        bit += N

    own = first_channel + tl.arange(0, BC)
    real = own < width
    channels += slot + own
    # Most programs have nothing new to say, and a load is far cheaper than a contended atomic.
    lowest, highest = tl.min(low, 1).to(tl.float64), tl.max(high, 1).to(tl.float64)
    lower = lowest < tl.load(channels + LOW * slots, real, other=-INF)
    higher = highest > tl.load(channels + HIGH * slots, real, other=INF)
    tl.atomic_min(channels + LOW * slots, lowest, lower, sem="relaxed")
    tl.atomic_max(channels + HIGH * slots, highest, higher, sem="relaxed")
    if ACTIVATION:
        if BP == 1:
            fired = tl.sum(marks, 1)
        else:
            mine = tl.reduce_or(marks, 1)
            # Programs that share a sample's positions must count it once between them.
            shared = real & (splits > 1)
            before = tl.atomic_or(scratch + scratch_offset + chunk * width + own, mine, shared, sem="relaxed")
            before = tl.where(shared, before, 0)
            fired = _fired(mine | before) - _fired(before)
        tl.atomic_add(channels + FIRED * slots, fired.to(tl.float64), real & (fired > 0), sem="relaxed")


@triton.jit
def alarm(x, cell, count, floor, call, BLOCK: tl.constexpr):
    """Write `call` to `cell` if a dense tensor holds NaN, +inf, or a value under `floor`."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + index, index < count, other=0.0).to(tl.float32)
    if tl.min(((value < INF) & (value >= floor)).to(tl.int32), 0) == 0:
        tl.store(cell, call)

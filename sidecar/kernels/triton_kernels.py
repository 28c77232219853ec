# mypy: disable-error-code="no-untyped-def, arg-type, assignment, var-annotated"
# Triton reads annotations as part of a kernel's signature, so only compile-time constants carry one.
"""The fused CUDA kernel, in Triton. `tiling` says which part of the tensor each program takes.

A tile is [repeats, rows, lanes, vector]. The middle two axes are the warp's threads, so reducing the outer two is free.
"""

import triton
import triton.language as tl

from sidecar.kernels import contract, tiling
from sidecar.records import observation

COUNT, NONFINITE = tl.constexpr(observation.COUNT), tl.constexpr(observation.NONFINITE)
LOW, HIGH, FIRED = map(tl.constexpr, (observation.LOW, observation.HIGH, observation.FIRED))
S1, S2, SHIFT = map(tl.constexpr, (contract.S1, contract.S2, contract.SHIFT))
MINUS_INF, FIELDS = tl.constexpr(contract.MINUS_INF), tl.constexpr(contract.FIELDS)
SMALLEST_SQUARE = tl.constexpr(contract.SMALLEST_SPREAD**2)
MOST_CANCELLATION = tl.constexpr(contract.MOST_CANCELLATION)
SAMPLE, CHANNEL, POSITION = map(tl.constexpr, (tiling.SAMPLE, tiling.CHANNEL, tiling.POSITION))
WARP, LOAD_BYTES, MARKED_SAMPLES = map(tl.constexpr, (tiling.WARP, tiling.LOAD_BYTES, tiling.MARKED_SAMPLES))
INF, NAN = tl.constexpr(float("inf")), tl.constexpr(float("nan"))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _first(index, block, skip):
    """Where a program starts on an axis, of which it takes every 2**skip-th index."""
    return ((index >> skip).to(tl.int64) * block << skip) + (index & ((1 << skip) - 1))


@triton.jit
def _taken(first, size, block, skip):
    return tl.minimum((size - first + (1 << skip) - 1) >> skip, block).to(tl.int32)


@triton.jit
def _threads(F: tl.constexpr):
    return (tl.arange(0, WARP // F.lanes)[:, None] * F.lanes + tl.arange(0, F.lanes)[None, :])[None, :, :, None]


@triton.jit
def _places(repeat, row, lane, F: tl.constexpr):
    """The sample, channel and position, within its tile, at which a vector starts."""
    sample = 0
    if F.columns == CHANNEL:
        channel, position = lane * F.vector, row
    else:
        channel, position = row, lane * F.vector
    if F.repeated == SAMPLE:
        sample = repeat
    elif F.repeated == CHANNEL:
        channel = channel + repeat * (F.extent(CHANNEL) // F.repeats)
    else:
        position = position + repeat * (F.extent(POSITION) // F.repeats)
    return sample, channel, position


@triton.jit
def _flat_places(WIDTH: tl.constexpr, F: tl.constexpr):
    """Tiles are loaded flat and then reshaped, since the compiler has only one way to deal one axis to the threads."""
    index = tl.arange(0, F.repeats * WARP * WIDTH)
    load = index // WIDTH
    sample, channel, position = _places(load // WARP, load % WARP // F.lanes, load % F.lanes, F)
    return sample, channel, position, index % WIDTH


@triton.jit
def _load_values(corner, steps, samples, channels, positions, F: tl.constexpr):
    sample, channel, position, element = _flat_places(F.vector, F)
    offsets = sample * steps[SAMPLE] + channel * steps[CHANNEL] + position * steps[POSITION] + element
    values = tl.load(corner + offsets, (sample < samples) & (channel < channels) & (position < positions), NAN)
    return values.reshape(F.repeats, WARP // F.lanes, F.lanes, F.vector).to(tl.float32)


@triton.jit
def _load_mask(corner, steps, samples, first, positions, F: tl.constexpr):
    WIDTH: tl.constexpr = F.vector if F.columns == POSITION else 1
    sample, _, position, element = _flat_places(WIDTH, F)
    position += element
    wanted = (sample < samples) & (position >= first) & (position < positions)
    places = corner + sample * steps[0] + position * steps[1]
    if F.columns == CHANNEL:  # with one axis, it would be dealt out in vectors, as the values are
        places, wanted = places[None, :], wanted[None, :]
    return tl.load(places, wanted, 0).reshape(F.repeats, WARP // F.lanes, F.lanes, WIDTH) != 0


@triton.jit
def _thread_sum(x, wanted, F: tl.constexpr):
    """Over each thread's values of one sample. `wanted` applies half-way, when there are few values left to choose."""
    x = tl.sum(x, 0 if F.columns == CHANNEL and F.repeated == POSITION else 3, keep_dims=True)
    x = tl.sum(tl.where(wanted, x, 0), 3, keep_dims=True)
    if F.repeated != SAMPLE:
        x = tl.sum(x, 0, keep_dims=True)
    return x


@triton.jit
def _hand_over(x, mine):
    """Add up the threads' sums for each sample, and leave each total with the one thread that keeps that sample."""
    total = tl.sum(tl.sum(x, 2, keep_dims=True), 1, keep_dims=True)
    return tl.sum(tl.where(mine, total, 0), 0, keep_dims=True)


@triton.jit
def _thread_range(value, F: tl.constexpr):
    """Over each thread's values of one channel, passing over NaN."""
    low, high = value, value
    if INTERPRETED:  # its minimum does not pass over NaN, as the hardware's does
        low, high = tl.where(value == value, value, INF), tl.where(value == value, value, -INF)
    if F.columns == POSITION:
        low, high = tl.min(low, 3, keep_dims=True), tl.max(high, 3, keep_dims=True)
    if F.repeated != CHANNEL:
        low, high = tl.min(low, 0, keep_dims=True), tl.max(high, 0, keep_dims=True)
    return low, high


@triton.jit
def _sweep(x, steps, keep, keep_steps, part, shared_shift, lo, hi, F: tl.constexpr, CAREFUL: tl.constexpr):
    """Reduce a program's part. Gives its samples' sums, one sample to a thread, and each thread's view of its channels.

    The quick form assumes finite values of ordinary size. The CAREFUL form, in float64, assumes nothing.
    """
    samples, channels, positions, lead = part
    row, lane = tl.arange(0, WARP // F.lanes)[None, :, None, None], tl.arange(0, F.lanes)[None, None, :, None]
    sample, channel, position = _places(tl.arange(0, F.repeats)[:, None, None, None], row, lane, F)
    thread, element = _threads(F), tl.arange(0, F.vector)[None, None, None, :]
    if F.columns == CHANNEL:
        real_channel, first_position = (element >= lead - channel) & (element < channels - channel), 0
    else:
        real_channel, first_position = channel < channels, lead

    real: tl.constexpr = tl.float64 if CAREFUL else tl.float32
    zero, marks = thread * 0, thread * real_channel * 0
    low, high = tl.full(marks.shape, INF, tl.float32), tl.full(marks.shape, -INF, tl.float32)
    shifts, sum1, sum2 = zero.to(tl.float32), zero.to(real), zero.to(real)
    lively, kept_positions, nonfinite, minus_inf = zero, zero, zero, zero
    done = 0
    while done < samples:
        present, mine = sample < samples - done, thread == done + sample
        none, bit = tl.zeros(mine.shape, tl.int32), tl.full((), 1, tl.int32) << done
        s1, s2, live, seen, bad, under = none.to(real), none.to(real), none.to(tl.float32), none, none, none
        if CAREFUL:
            shift = tl.sum(tl.sum(tl.where(mine, shared_shift, 0.0), 2, keep_dims=True), 1, keep_dims=True)
        else:
            shift = present * 0.0
        start = 0
        while start < (1 if F.repeated == SAMPLE else positions):
            first, left, corner = first_position - start, positions - start, x + done * steps[SAMPLE]
            value = _load_values(corner + start * steps[POSITION], steps, samples - done, channels, left, F)
            if not CAREFUL:
                # Loaded again at each step, so that no step waits for it before asking for its tile.
                shift = tl.load(corner + sample * steps[SAMPLE] + lead, present).to(tl.float32)
            kept, wanted = present & (position < left), real_channel
            if F.masked:
                place = keep + done * keep_steps[0] + start * keep_steps[1]
                kept = _load_mask(place, keep_steps, samples - done, first, left, F)
                seen += _thread_sum(kept.to(tl.int32), channel == 0, F)
            elif F.columns == POSITION:
                kept = ((position >= WARP * F.vector) | (element >= first - position)) & (element < left - position)
            # Absent values are NaN, which minima, maxima and comparisons all pass over.
            if F.masked or F.columns == POSITION:
                value = tl.where(kept, value, NAN)
            if F.repeated == SAMPLE:
                value, kept, wanted = tl.where(real_channel, value, NAN), real_channel, kept
            if CAREFUL:
                finite = tl.abs(value) < INF
                bad += _thread_sum((kept & ~finite).to(tl.int32), wanted, F)
                under += _thread_sum((value == -INF).to(tl.int32), wanted, F)
                value, kept = tl.where(finite, value, NAN), finite
            offset = tl.where(kept, value.to(real) - shift.to(real), 0.0)
            s1, s2 = s1 + _thread_sum(offset, wanted, F), s2 + _thread_sum(offset * offset, wanted, F)
            least, most = _thread_range(value, F)
            low, high = tl.minimum(low, least), tl.maximum(high, most)
            if F.bounds > 0:
                fires = value > lo if F.bounds == 1 else (value > lo) & (value < hi)
                fires = tl.where(fires, 1.0, 0.0)
                live += _thread_sum(fires, wanted, F)
                if F.repeated == SAMPLE:  # one position decides the sample, so there is nothing to mark: just count
                    marks += tl.sum(fires, 0, keep_dims=True).to(tl.int32)
                elif F.bounds == 1:
                    marks |= tl.where(most > lo, bit + (bit << MARKED_SAMPLES), 0)
                else:
                    marks |= tl.where(most > lo, bit, 0) | tl.where(least < hi, bit << MARKED_SAMPLES, 0)
            start += F.extent(POSITION)
        shifts += tl.sum(tl.where(mine, shift, 0.0), 0, keep_dims=True)
        sum1, sum2 = sum1 + _hand_over(s1, mine), sum2 + _hand_over(s2, mine)
        if F.bounds > 0:
            lively += _hand_over(live.to(tl.int32), mine)
        if F.masked:
            kept_positions += _hand_over(seen, mine)
        if CAREFUL:
            nonfinite, minus_inf = nonfinite + _hand_over(bad, mine), minus_inf + _hand_over(under, mine)
        done += F.extent(SAMPLE)

    if not F.masked:
        kept_positions += positions - first_position
    count = kept_positions.to(tl.float64) * (channels - lead + first_position) - nonfinite.to(tl.float64)
    sums = count, sum1.to(tl.float64), sum2.to(tl.float64), shifts, lively, nonfinite, minus_inf
    return sums, (low, high, marks)


@triton.jit
def _add_sums(target, present, sums, shared_shift, F: tl.constexpr):
    count, sum1, sum2, shift, lively, nonfinite, minus_inf = sums
    # Sums were taken about a value of the program's own. They move to the value that the whole sample shares.
    move = tl.where(count > 0, shift.to(tl.float64) - shared_shift.to(tl.float64), 0.0)
    flat = count - lively.to(tl.float64) if F.bounds > 0 else count * 0
    # The four fields share a cache line, and atomics on one line queue up, so they go as one.
    field = tl.arange(0, 4)[None, :]
    parts = tl.where(field == COUNT, count.reshape(WARP, 1), flat.reshape(WARP, 1))
    parts = tl.where(field == S1, (sum1 + count * move).reshape(WARP, 1), parts)
    parts = tl.where(field == S2, (sum2 + move * (2 * sum1 + count * move)).reshape(WARP, 1), parts)
    tl.atomic_add(target.reshape(WARP, 1) + field, parts, present.reshape(WARP, 1) & (field < 4), sem="relaxed")
    tl.atomic_add(target + NONFINITE, nonfinite.to(tl.float64), nonfinite > 0, sem="relaxed")
    tl.atomic_add(target + MINUS_INF, minus_inf.to(tl.float64), minus_inf > 0, sem="relaxed")


@triton.jit
def _fired(marks):
    """How many samples have both marks."""
    bits = marks & (marks >> MARKED_SAMPLES) & 0xFFFF
    bits = (bits & 0x5555) + ((bits >> 1) & 0x5555)
    bits = (bits & 0x3333) + ((bits >> 2) & 0x3333)
    bits = (bits & 0x0F0F) + ((bits >> 4) & 0x0F0F)
    return (bits & 0xFF) + (bits >> 8)


@triton.jit
def _add_channels(target, slots, scratch, shared, present, ranges, F: tl.constexpr):
    low, high, marks = ranges
    axis: tl.constexpr = 1 if F.columns == CHANNEL else 2
    size: tl.constexpr = F.extent(CHANNEL)
    low, high = tl.min(low, axis).reshape(size).to(tl.float64), tl.max(high, axis).reshape(size).to(tl.float64)
    # Most programs have nothing new to say, and a load is far cheaper than a contended atomic.
    lower = present & (low < tl.load(target + LOW * slots, present))
    higher = present & (high > tl.load(target + HIGH * slots, present))
    tl.atomic_min(target + LOW * slots, low, lower, sem="relaxed")
    tl.atomic_max(target + HIGH * slots, high, higher, sem="relaxed")
    if F.bounds > 0:
        if F.repeated == SAMPLE:
            fired = marks.reshape(size)
        else:
            mine = tl.reduce_or(marks, axis).reshape(size)
            before = tl.where(present & shared, tl.atomic_or(scratch, mine, present & shared, sem="relaxed"), 0)
            fired = _fired(mine | before) - _fired(before)
        tl.atomic_add(target + FIRED * slots, fired.to(tl.float64), present & (fired > 0), sem="relaxed")


@triton.jit
def _reduce_block(buffers, sizes, strides, skips, part, lo, hi, F: tl.constexpr, CAREFUL: tl.constexpr):
    """Add one block of channels to the results. The quick form adds nothing, and says so, where float32 will not do."""
    x, keep, sums, channels, slots, scratch, shared = buffers
    first_sample, first_channel, first_position, run, span, lead = part
    width, positions = sizes[CHANNEL], sizes[POSITION]
    V: tl.constexpr = F.vector
    corner = x + first_sample * strides[SAMPLE] + first_channel * strides[CHANNEL] + first_position * strides[POSITION]
    if V > 1:  # it is aligned already; this is for the compiler to know
        corner = tl.multiple_of((corner.to(tl.int64) & -LOAD_BYTES).to(x.dtype), LOAD_BYTES)
    steps = (
        (strides[SAMPLE] << skips[SAMPLE]) // V * V,
        1 if V > 1 and F.columns == CHANNEL else (strides[CHANNEL] << skips[CHANNEL]) // V * V,
        1 if V > 1 and F.columns == POSITION else (strides[POSITION] << skips[POSITION]) // V * V,
    )
    samples = _taken(first_sample, sizes[SAMPLE], run, skips[SAMPLE])
    own_channels = _taken(first_channel, width, F.extent(CHANNEL), skips[CHANNEL])
    own = samples, own_channels, _taken(first_position, positions, span, skips[POSITION]), lead

    sample, present = first_sample + (_threads(F) << skips[SAMPLE]), _threads(F) < samples
    wanted = present & (tl.load(keep + sample * positions, present) != 0) if F.masked else present
    shared_shift = tl.load(x + sample * strides[SAMPLE], wanted, other=0.0).to(tl.float32)
    shared_shift = tl.where(tl.abs(shared_shift) < INF, shared_shift, 0.0)
    keep += first_sample * positions + first_position
    keep_steps = positions << skips[SAMPLE], 1 << skips[POSITION]
    totals, ranges = _sweep(corner, steps, keep, keep_steps, own, shared_shift, lo, hi, F, CAREFUL)

    count, sum1, sum2 = totals[0], totals[1], totals[2]
    sound = (sum2 < INF) & (count * sum2 <= MOST_CANCELLATION * (count * sum2 - sum1 * sum1))
    sound &= (sum2 >= count * SMALLEST_SQUARE) | (sum1 == 0)
    added = CAREFUL or tl.min(sound.to(tl.int32)) == 1
    if added:
        _add_sums(sums + sample * FIELDS, present, totals, shared_shift, F)
        leads = present & (first_channel <= 0) & (first_position <= 0)
        tl.store(sums + sample * FIELDS + SHIFT, shared_shift.to(tl.float64), leads)
        channel = first_channel + (tl.arange(0, F.extent(CHANNEL)) << skips[CHANNEL])
        real = (channel >= 0) & (channel < width)
        _add_channels(channels + channel, slots, scratch + channel, shared, real, ranges, F)
    return added


@triton.jit
def reduce(
    x, keep, sums, channels, scratch, sums_offset, slot, slots, scratch_offset, lo, hi,
    samples, width, positions, sample_stride, channel_stride, position_stride,
    sample_skip, channel_skip, position_skip, run, span, blocks, spans, F: tl.constexpr,
):  # fmt: skip
    """`run` and `span` are a program's samples and positions, and `blocks` and `spans` count programs along an axis."""
    program = tl.program_id(0)
    run_index = program // (blocks * spans)
    sample = _first(run_index, run, sample_skip)
    channel = _first(program % blocks, F.extent(CHANNEL), channel_skip)
    position = _first(program // blocks % spans, span, position_skip)
    corner = x + sample * sample_stride + channel * channel_stride + position * position_stride
    lead = (corner.to(tl.int64) // x.dtype.element_ty.itemsize % F.vector).to(tl.int32)
    if F.columns == CHANNEL:
        channel -= lead
    else:
        position -= lead
    # Only a row's first part starts before the row does.
    lead = tl.where(tl.minimum(channel, position) < 0, lead, 0)

    sizes = samples, width, positions.to(tl.int64)
    strides = sample_stride.to(tl.int64), channel_stride.to(tl.int64), position_stride.to(tl.int64)
    skips = sample_skip, channel_skip, position_skip
    scratch += scratch_offset + run_index.to(tl.int64) * width
    buffers = x, keep, sums + sums_offset, channels + slot, slots, scratch, spans > 1
    if (sample < samples) & (channel < width) & (position < positions):
        part = sample, channel, position, run, span, lead
        if not _reduce_block(buffers, sizes, strides, skips, part, lo, hi, F, False):
            # One load at a time, since this rare path must not take the quick one's registers.
            stop = tl.minimum(channel + (F.extent(CHANNEL) << channel_skip), width)
            while channel < stop:
                part = sample, channel, position, run, span, lead
                _reduce_block(buffers, sizes, strides, skips, part, lo, hi, F.single(), True)
                channel += F.single().extent(CHANNEL) << channel_skip


@triton.jit
def alarm(x, cell, count, floor, call, BLOCK: tl.constexpr):
    """Write `call` to `cell` if a dense tensor holds NaN, +inf, or a value under `floor`."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + index, index < count, other=0.0).to(tl.float32)
    if tl.min(((value < INF) & (value >= floor)).to(tl.int32), 0) == 0:
        tl.store(cell, call)

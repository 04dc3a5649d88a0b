"""The forward and backward recursions, one program for each row and direction."""

import triton
import triton.language as tl

from gendisc_torch.chain.backends.triton_cuda.pieces import (
    CEILING,
    DROPPED,
    FIRST,
    IGNORE,
    extent,
    first_matrix,
    load_step,
    load_tile,
    matrix_into,
    num_steps,
)
from gendisc_torch.kernels.log_blocks import INF, finite, nan_unless, poisoned, times
from gendisc_torch.kernels.triton_jit import Block, Pointer, Size, kernel


@triton.jit
def _log_step(
    belief: Block, transitions: Pointer, num_tags: Size, BLOCK: tl.constexpr, SLAB: tl.constexpr, MAXIMUM: tl.constexpr
) -> Block:
    """Return logsumexp_i(belief[i] + transitions[i, :]), or the maximum, reading ``SLAB`` rows at a time."""
    lanes = tl.arange(0, BLOCK)
    peak, mass = tl.full([BLOCK], -INF, belief.dtype), tl.zeros([BLOCK], belief.dtype)
    for first in range(0, BLOCK if SLAB == BLOCK else num_tags, SLAB):
        sources = first + tl.arange(0, SLAB)
        slab = belief if SLAB == BLOCK else tl.gather(belief, sources, 0)
        scores = poisoned(slab[:, None] + load_tile(transitions, sources, lanes, num_tags))
        higher = tl.maximum(peak, tl.max(scores, 0))
        if not MAXIMUM:
            mass = mass * tl.exp(peak - finite(higher)) + tl.sum(tl.exp(scores - finite(higher)[None, :]), 0)
        peak = higher
    if not MAXIMUM:
        peak += tl.log(mass)
    return peak


@triton.jit
def _log_slope(
    belief: Block,
    slope: Block,
    incoming: Block,
    transitions: Pointer,
    along: Pointer,
    matrix: Block,
    num_tags: Size,
    BLOCK: tl.constexpr,
    SLAB: tl.constexpr,
) -> Block:
    """Return the derivative of ``incoming``, the result of a step in log space."""
    lanes = tl.arange(0, BLOCK)
    total, mass = tl.zeros_like(belief), tl.zeros_like(belief)
    for first in range(0, BLOCK if SLAB == BLOCK else num_tags, SLAB):
        sources = first + tl.arange(0, SLAB)
        slab = belief if SLAB == BLOCK else tl.gather(belief, sources, 0)
        shares = tl.exp((slab[:, None] + load_tile(transitions + matrix, sources, lanes, num_tags)) - incoming[None, :])
        terms = (slope if SLAB == BLOCK else tl.gather(slope, sources, 0))[:, None]
        if along is not None:
            terms += load_tile(along + matrix, sources, lanes, num_tags)
        total, mass = total + tl.sum(times(shares, terms), 0), mass + tl.sum(shares, 0)
    return total / mass


@triton.jit
def _fetch(
    emissions: Pointer, mask: Pointer, tags: Pointer, step: Block, exists: Block, lanes: Block, num_tags: Size
) -> tuple[Block, Block, Block]:
    """Begin loading a step's emissions, mask and tag. Nothing here waits for them."""
    emission = load_step(emissions, step, exists, lanes, num_tags)
    unmasked = exists if mask is None else tl.load(mask + step, exists)
    tag = tl.zeros([], tl.int64) if tags is None else tl.load(tags + step, exists)
    return emission, unmasked, tag


@triton.jit
def _path_score(
    emissions: Pointer,
    transitions: Pointer,
    start: Pointer,
    end: Pointer,
    tags: Pointer,
    previous: Pointer,
    length: Block,
    last: Block,
    num_tags: Size,
    PER_STEP: tl.constexpr,
) -> Block:
    """Return the float64 score of one row's tags, or NaN if one is out of range."""
    total = tl.zeros([128], tl.float64)
    for first in range(0, length, 128):
        time = first + tl.arange(0, 128)
        before = tl.load(previous + time, time < length, DROPPED)
        tag = tl.load(tags + time, before != DROPPED, 0)
        source = tl.load(tags + before, before >= 0, 0)
        known = (tag >= 0) & (tag < num_tags) & (source >= 0) & (source < num_tags)
        moves = matrix_into(transitions, time, num_tags, PER_STEP) + source * num_tags + tag
        total += tl.load(emissions + time.to(tl.int64) * num_tags + tag, known & (before != DROPPED), 0.0).to(
            tl.float64
        )
        total += tl.load(moves, known & (before >= 0), 0.0).to(tl.float64)
        total += tl.load(start + tag, known & (before == FIRST), 0.0).to(tl.float64)
        total += tl.load(end + tag, known & (time == last), 0.0).to(tl.float64)
        total = nan_unless(known, total)
    return tl.sum(total, 0)


@kernel
def scan_kernel(
    emissions: Pointer,
    transitions: Pointer,
    transposed: Pointer,
    start: Pointer,
    end: Pointer,
    mask: Pointer,
    offsets: Pointer,
    tags: Pointer,
    value: Pointer,
    lattice: Pointer,
    shifts: Pointer,
    previous: Pointer,
    last: Pointer,
    along_emissions: Pointer,
    along_transitions: Pointer,
    along_transposed: Pointer,
    along_start: Pointer,
    along_end: Pointer,
    slope_value: Pointer,
    slope_lattice: Pointer,
    slope_shifts: Pointer,
    width: Size,
    num_tags: Size,
    matrices_per_row: Size,
    start_stride: Size,
    end_stride: Size,
    BLOCK: tl.constexpr,
    SLAB: tl.constexpr,
    RESIDENT: tl.constexpr,
    PER_STEP: tl.constexpr,
    MAXIMUM: tl.constexpr,
    LOG_FLOOR: tl.constexpr,
) -> None:
    """Run alpha[t, j] = emission[t, j] + logsumexp_i(alpha[t - 1, i] + transition[i, j]), or its reverse.

    If ``RESIDENT``, exp(transitions) stays in registers and a step is a product of probabilities, which
    is redone in log space whenever a sum falls below the floor. The backward direction reads a transposed
    copy, so that in both the lanes lie along the axis that a step keeps.

    With ``along_emissions``, each quantity has a slope beside it: its derivative along the ``along_`` scores.
    """
    row, forward = tl.program_id(0).to(tl.int64), tl.program_id(1) == 0
    first, length = extent(offsets, row, width)
    lanes = tl.arange(0, BLOCK)
    real = lanes < num_tags
    start += row * start_stride
    end += row * end_stride
    own = first_matrix(row, first, matrices_per_row, num_tags)
    moves, along_moves = tl.where(forward, transitions, transposed) + own, along_transitions
    plane = tl.program_id(1) * num_steps(offsets, tl.num_programs(0), width) * num_tags
    if RESIDENT:
        tile = poisoned(load_tile(moves, lanes, lanes, num_tags))
        peak = tl.max(tile, 0)
        if not MAXIMUM:
            tile = tl.exp(tile - finite(peak)[None, :])

    belief = tl.load(tl.where(forward, start, end) + lanes, real, -INF)
    slope, slope_total = tl.zeros_like(belief), tl.zeros([], tl.float64)
    if along_transitions is not None:
        along_start += row * start_stride
        along_end += row * end_stride
        along_moves = tl.where(forward, along_transitions, along_transposed) + own
        slope = tl.load(tl.where(forward, along_start, along_end) + lanes, real, 0.0)
        if RESIDENT:
            slope_tile = times(tile, load_tile(along_moves, lanes, lanes, num_tags))

    total, latest = tl.zeros([], tl.float64), tl.full([], FIRST, tl.int32)
    time, stride = tl.where(forward, 0, length - 1), tl.where(forward, 1, -1)
    emission, unmasked, tag = _fetch(emissions, mask, tags, first + time, length > 0, lanes, num_tags)
    for done in range(length):
        step = first + time
        ahead = _fetch(emissions, mask, tags, step + stride, done + 1 < length, lanes, num_tags)
        kept = unmasked & (tag != IGNORE)
        tl.store(previous + step, tl.where(kept, latest, DROPPED), forward)
        if kept:
            incoming, slope_in = belief, slope
            if along_emissions is not None:
                along = tl.load(along_emissions + step * num_tags + lanes, real, 0.0)
            if latest >= 0:
                in_logs = tl.full([], not RESIDENT, tl.int1)
                if RESIDENT and MAXIMUM:
                    incoming = tl.max(belief[:, None] + tile, 0)
                elif RESIDENT:
                    mass = tl.exp(belief)
                    sums = tl.sum(mass[:, None] * tile, 0)
                    logs = tl.log(sums)
                    incoming = logs + peak
                    in_logs = tl.max(((logs < LOG_FLOOR) & (peak > -INF)).to(tl.int32), 0) > 0
                    if along_emissions is not None:
                        terms = times(mass, slope)[:, None] * tile
                        if along_transitions is not None:
                            terms += mass[:, None] * slope_tile
                        slope_in = tl.sum(terms, 0) / sums
                if in_logs:
                    matrix = matrix_into(0, tl.maximum(time, latest), num_tags, PER_STEP)
                    incoming = _log_step(belief, moves + matrix, num_tags, BLOCK, SLAB, MAXIMUM)
                    if along_emissions is not None:
                        slope_in = _log_slope(
                            belief, slope, incoming, moves, along_moves, matrix, num_tags, BLOCK, SLAB
                        )
            scores = poisoned(incoming + emission)
            shift = tl.max(scores, 0)
            # The shift comes off the emission first: the two are close, so large emissions lose nothing.
            belief = tl.minimum((emission - finite(shift)) + incoming, CEILING)
            tl.store(lattice + plane + step * num_tags + lanes, tl.where(forward, belief, incoming), real)
            tl.store(shifts + step, finite(shift), forward)
            total += shift.to(tl.float64)
            if along_emissions is not None:  # the likeliest tag's slope is taken off, which keeps the others' small
                center = tl.max(tl.where(real & (scores == shift), slope_in + along, -INF), 0)
                slope = (along - center) + slope_in
                tl.store(slope_lattice + plane + step * num_tags + lanes, tl.where(forward, slope, slope_in), real)
                tl.store(slope_shifts + step, center, forward)
                slope_total += center.to(tl.float64)
            latest = time
        emission, unmasked, tag = ahead
        time += stride

    if forward:
        if latest >= 0:
            closing = poisoned(belief + tl.load(end + lanes, real, -INF))
            top = tl.max(closing, 0)
            total += top.to(tl.float64)
            if not MAXIMUM:
                shares = tl.exp(closing - finite(top))
                total += tl.log(tl.sum(shares, 0)).to(tl.float64)
                if along_transitions is not None:
                    slope += tl.load(along_end + lanes, real, 0.0)
                slope_total += (tl.sum(times(shares, slope), 0) / tl.sum(shares, 0)).to(tl.float64)
        if along_emissions is not None:
            tl.store(slope_value + row, slope_total)
        total = nan_unless(total < INF, total)
        if tags is not None:
            tl.debug_barrier()  # every thread now reads `previous`, which one of them wrote
            gold = _path_score(
                emissions + first * num_tags,
                moves,
                start,
                end,
                tags + first,
                previous + first,
                length,
                latest,
                num_tags,
                PER_STEP,
            )
            total = finite(total) - gold
            total = tl.where(total < 0, 0.0, total)
        tl.store(value + row, total)
        tl.store(last + row, latest)

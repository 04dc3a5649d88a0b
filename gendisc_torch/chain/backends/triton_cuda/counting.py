"""Marginals and expected counts, in parallel over blocks of steps.

p(y[t - 1] = i, y[t] = j) factors into before[t, i] * exp(transition[i, j] - peak[j]) * after[t, j], so the
sum over a block is one matrix product. A block in which ``after`` is huge, which means that the other
factors may have underflowed, is added step by step in log space instead.
"""

import triton
import triton.language as tl

from gendisc_torch.chain.backends.triton_cuda.pieces import (
    DROPPED,
    FIRST,
    extent,
    first_matrix,
    load_tile,
    matrix_into,
    num_steps,
    pick,
)
from gendisc_torch.kernels.log_blocks import INF, finite, nan_unless, times
from gendisc_torch.kernels.triton_jit import Block, Blocks, Pointer, Size, kernel


@triton.jit
def _load_steps(array: Pointer, steps: Block, used: Block, columns: Block, num_tags: Size) -> Block:
    return tl.load(
        array + steps[:, None] * num_tags + columns[None, :], used[:, None] & (columns < num_tags)[None, :], -INF
    )


@triton.jit
def _load_both(lattice: Pointer, plane: Block, steps: Block, kept: Block, columns: Block, num_tags: Size) -> Block:
    """Return the sum of a lattice's two directions."""
    past = _load_steps(lattice, steps, kept, columns, num_tags)
    return past + _load_steps(lattice + plane, steps, kept, columns, num_tags)


@triton.jit
def _normalizer(
    lattice: Pointer, slopes: Pointer, plane: Block, steps: Block, kept: Block, num_tags: Size, TILE: tl.constexpr
) -> tuple[Block, Block, Block]:
    """Return each step's peak of log(alpha * beta), 1 / sum(alpha * beta / exp(peak)), and its mean slope."""
    peak = tl.full(steps.shape, -INF, lattice.dtype.element_ty)
    mass, moment = tl.zeros_like(peak), tl.zeros_like(peak)
    for first in range(0, num_tags, TILE):
        columns = first + tl.arange(0, TILE)
        scores = _load_both(lattice, plane, steps, kept, columns, num_tags)
        higher = tl.maximum(peak, tl.max(scores, 1))
        decay, shares = tl.exp(peak - finite(higher)), tl.exp(scores - finite(higher)[:, None])
        peak, mass = higher, mass * decay + tl.sum(shares, 1)
        if slopes is not None:
            terms = times(shares, _load_both(slopes, plane, steps, kept, columns, num_tags))
            moment = moment * decay + tl.sum(terms, 1)
    scale = tl.where(mass == 0, 0.0, 1 / mass)
    return finite(peak)[:, None], scale[:, None], (moment * scale)[:, None]


@triton.jit
def _contract(before: Block, after: Block) -> Block:
    """Return the sum over t of before[t, i] * after[t, j]."""
    if before.shape[1] < 16:  # too narrow for a matrix product
        return tl.sum(before[:, :, None] * after[:, None, :], 0)
    else:
        return tl.dot(tl.trans(before), after, input_precision="ieee", out_dtype=before.dtype)


@triton.jit
def _expected_moves(
    source: Block,
    moves: Block,
    emission: Block,
    onward: Block,
    scale: Block,
    slopes: Blocks,
    LOG_FLOOR: tl.constexpr,
) -> Block:
    """Return the sum over t of exp(source[t, i] + moves[i, j] + emission[t, j] + onward[t, j]) * scale[t].

    Unless ``slopes`` is empty, each term is multiplied by slopes[0][t, i] + slopes[1][t, j], plus any slopes[2][i, j].
    """
    peak = tl.max(moves, 0)[None, :]
    target = (emission + peak) + onward
    if tl.max(tl.max(target, 1), 0) > -LOG_FLOOR:
        steps, total = tl.arange(0, source.shape[0])[:, None], tl.zeros_like(moves)
        for step in range(source.shape[0]):
            scores = (pick(source, steps, step)[:, None] + moves) + pick(emission, steps, step)[None, :]
            pairs = tl.exp(scores + pick(onward, steps, step)[None, :]) * pick(scale, steps, step)[None, :]
            if len(slopes) > 0:
                slope = pick(slopes[0], steps, step)[:, None] + pick(slopes[1], steps, step)[None, :]
                pairs = times(pairs, slope + slopes[2] if len(slopes) > 2 else slope)
            total += pairs
    else:
        before, after = tl.exp(source), tl.exp(target) * scale
        if len(slopes) == 0:
            total = _contract(before, after)
        else:
            total = _contract(times(before, slopes[0]), after) + _contract(before, times(after, slopes[1]))
            if len(slopes) > 2:
                total += times(_contract(before, after), slopes[2])
        total = times(tl.exp(moves - finite(peak)), total)
    return total


@kernel
def expect_kernel(
    emissions: Pointer,
    transitions: Pointer,
    offsets: Pointer,
    tags: Pointer,
    weights: Pointer,
    value: Pointer,
    lattice: Pointer,
    shifts: Pointer,
    previous: Pointer,
    last: Pointer,
    along_emissions: Pointer,
    along_transitions: Pointer,
    slope_lattice: Pointer,
    slope_shifts: Pointer,
    marginals: Pointer,
    counts: Pointer,
    pairs: Pointer,
    num_rows: Size,
    width: Size,
    num_tags: Size,
    matrices_per_row: Size,
    weight_stride: Size,
    groups: Size,
    TILE: tl.constexpr,
    STEPS: tl.constexpr,
    PER_STEP: tl.constexpr,
    LOG_FLOOR: tl.constexpr,
) -> None:
    """Fill ``marginals``, and if given ``pairs``, or in ``counts`` a partial sum for each program along axis 0.

    Such a program takes every ``groups``-th row, and shares each row's blocks with the others of its group.
    Axes 1 and 2 tile the tags moved to and moved from. The partial sums need no atomics, so they are repeatable.
    With ``slope_lattice``, each probability is multiplied by its slope less the mean, which gives its derivative.
    """
    part, splits = tl.program_id(0), tl.num_programs(0) // groups
    targets, sources = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.program_id(2) * TILE + tl.arange(0, TILE)
    writes = targets < tl.where(tl.program_id(2) == 0, num_tags, 0)
    inside = (sources < num_tags)[:, None] & (targets < num_tags)[None, :]
    plane = num_steps(offsets, num_rows, width) * num_tags
    dtype: tl.constexpr = lattice.dtype.element_ty
    moved, started, ended = tl.zeros([TILE, TILE], dtype), tl.zeros([TILE], dtype), tl.zeros([TILE], dtype)

    for index in range(part // splits, num_rows, groups):
        row = tl.cast(index, tl.int64)
        first, length = extent(offsets, row, width)
        row_value, row_last = tl.load(value + row), tl.load(last + row)
        weight = tl.full([], 1, dtype) if weights is None else tl.load(weights + row * weight_stride).to(dtype)
        weight = nan_unless(row_value == row_value, tl.where((tl.abs(row_value) == INF) | (row_last < 0), 0.0, weight))
        own = first_matrix(row, first, matrices_per_row, num_tags)
        for block in range(part % splits * STEPS, length, splits * STEPS):
            time = block + tl.arange(0, STEPS)
            steps = first + time
            before = tl.load(previous + steps, time < length, DROPPED)
            kept, entered = before != DROPPED, before >= 0
            peak, scale, mean = _normalizer(lattice, slope_lattice, plane, steps, kept, num_tags, TILE)
            onward = _load_steps(lattice + plane, steps, kept, targets, num_tags)
            gradient = tl.exp((_load_steps(lattice, steps, kept, targets, num_tags) + onward) - peak) * scale
            if tags is not None:
                observed = tl.load(tags + steps, kept, -1)[:, None] == targets[None, :]
                gradient -= observed.to(dtype)
            gradient = tl.where(kept[:, None], gradient * weight, 0.0)
            if slope_lattice is not None:
                gradient = times(gradient, _load_both(slope_lattice, plane, steps, kept, targets, num_tags) - mean)
            written = (time < length)[:, None] & writes[None, :]
            tl.store(marginals + steps[:, None] * num_tags + targets[None, :], gradient, written)

            if counts is not None or pairs is not None:
                source = _load_steps(lattice, first + before, entered, sources, num_tags)
                emission = _load_steps(emissions, steps, entered, targets, num_tags)
                emission -= tl.load(shifts + steps, kept, 0.0)[:, None]
                if tags is not None:
                    left = tl.load(tags + first + before, entered, -1)[:, None] == sources[None, :]
                slopes: Blocks = ()
                if slope_lattice is not None:
                    ahead = _load_steps(along_emissions, steps, entered, targets, num_tags)
                    ahead -= tl.load(slope_shifts + steps, kept, 0.0)[:, None]
                    ahead += _load_steps(slope_lattice + plane, steps, entered, targets, num_tags) - mean
                    slopes = _load_steps(slope_lattice, first + before, entered, sources, num_tags), ahead

            if counts is not None:
                if (block + STEPS > row_last) | (tl.max((before == FIRST).to(tl.int32), 0) > 0):
                    started += pick(gradient, before[:, None], FIRST)
                    ended += pick(gradient, time[:, None], row_last)
                moves = load_tile(transitions + own, sources, targets, num_tags)
                if along_transitions is not None:
                    slopes = slopes[0], slopes[1], load_tile(along_transitions + own, sources, targets, num_tags)
                difference = _expected_moves(source, moves, emission, onward - peak, scale, slopes, LOG_FLOOR)
                if tags is not None:
                    difference -= _contract(left.to(dtype), observed.to(dtype))
                moved += times(weight, difference)

            if pairs is not None:
                tile = (sources[:, None] * num_tags + targets[None, :])[None]
                used = entered[:, None, None] & inside[None]
                places = matrix_into(own, time[:, None, None], num_tags, PER_STEP) + tile
                scores = (source[:, :, None] + tl.load(transitions + places, used, -INF)) + emission[:, None, :]
                found = tl.exp(scores + (onward - peak)[:, None, :]) * scale[:, :, None]
                if tags is not None:
                    found -= (left[:, :, None] & observed[:, None, :]).to(dtype)
                found = tl.where(used, found * weight, 0.0)
                if slope_lattice is not None:
                    slope = slopes[0][:, :, None] + slopes[1][:, None, :]
                    if along_transitions is not None:
                        slope += tl.load(along_transitions + places, used, 0.0)
                    found = times(found, slope)
                move = (steps - 1 - (row if offsets is None else 0))[:, None, None]
                exists = ((time < length) & ((time if offsets is None else steps) > 0))[:, None, None]
                tl.store(pairs + move * num_tags * num_tags + tile, found, exists & inside[None])

    if counts is not None:
        table = counts + part.to(tl.int64) * (num_tags + 2) * num_tags + targets
        tl.store(table[None, :] + sources[:, None] * num_tags, moved, inside)
        tl.store(table + num_tags * num_tags, started, writes)
        tl.store(table + (num_tags + 1) * num_tags, ended, writes)

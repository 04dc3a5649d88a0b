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
    INF,
    extent,
    finite,
    load_tile,
    nan_unless,
    num_steps,
    pick,
)
from gendisc_torch.kernels.triton_jit import Block, Pointer, Size, kernel


@triton.jit
def _load_steps(array: Pointer, steps: Block, used: Block, columns: Block, num_tags: Size) -> Block:
    return tl.load(
        array + steps[:, None] * num_tags + columns[None, :], used[:, None] & (columns < num_tags)[None, :], -INF
    )


@triton.jit
def _normalizer(
    filtered: Pointer, future: Pointer, steps: Block, kept: Block, num_tags: Size, TILE: tl.constexpr
) -> tuple[Block, Block]:
    """Return each step's peak of log(alpha * beta), and the reciprocal of the sum of alpha * beta / exp(peak)."""
    peak = tl.full(steps.shape, -INF, filtered.dtype.element_ty)
    mass = tl.zeros_like(peak)
    for first in range(0, num_tags, TILE):
        columns = first + tl.arange(0, TILE)
        scores = _load_steps(filtered, steps, kept, columns, num_tags) + _load_steps(
            future, steps, kept, columns, num_tags
        )
        higher = tl.maximum(peak, tl.max(scores, 1))
        mass = mass * tl.exp(peak - finite(higher)) + tl.sum(tl.exp(scores - finite(higher)[:, None]), 1)
        peak = higher
    return finite(peak)[:, None], tl.where(mass == 0, 0.0, 1 / mass)[:, None]


@triton.jit
def _expected_moves(
    source: Block,
    moves: Block,
    emission: Block,
    onward: Block,
    scale: Block,
    STEPS: tl.constexpr,
    LOG_FLOOR: tl.constexpr,
) -> Block:
    """Return the sum over t of exp(source[t, i] + moves[i, j] + emission[t, j] + onward[t, j]) * scale[t]."""
    peak = tl.max(moves, 0)[None, :]
    target = (emission + peak) + onward
    if tl.max(tl.max(target, 1), 0) > -LOG_FLOOR:
        times, total = tl.arange(0, STEPS)[:, None], tl.zeros_like(moves)
        for time in range(STEPS):
            scores = (pick(source, times, time)[:, None] + moves) + pick(emission, times, time)[None, :]
            total += tl.exp(scores + pick(onward, times, time)[None, :]) * pick(scale, times, time)[None, :]
    else:
        total = tl.dot(tl.trans(tl.exp(source)), tl.exp(target) * scale, input_precision="ieee", out_dtype=moves.dtype)
        total *= tl.exp(moves - finite(peak))
    return total


@kernel
def expect_kernel(
    emissions: Pointer,
    transitions: Pointer,
    offsets: Pointer,
    tags: Pointer,
    weights: Pointer,
    value: Pointer,
    filtered: Pointer,
    shifts: Pointer,
    previous: Pointer,
    last: Pointer,
    marginals: Pointer,
    counts: Pointer,
    num_rows: Size,
    width: Size,
    num_tags: Size,
    matrices_per_row: Size,
    weight_stride: Size,
    groups: Size,
    TILE: tl.constexpr,
    STEPS: tl.constexpr,
    LOG_FLOOR: tl.constexpr,
) -> None:
    """Fill ``marginals``, and unless it is None, one partial sum in ``counts`` for each program along axis 0.

    Such a program takes every ``groups``-th row, and shares each row's blocks with the others of its group.
    Axes 1 and 2 tile the tags moved to and moved from. The partial sums need no atomics, so they are repeatable.
    """
    part, splits = tl.program_id(0), tl.num_programs(0) // groups
    targets, sources = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.program_id(2) * TILE + tl.arange(0, TILE)
    writes = targets < tl.where(tl.program_id(2) == 0, num_tags, 0)
    future = filtered + num_steps(offsets, num_rows, width) * num_tags
    dtype: tl.constexpr = filtered.dtype.element_ty
    moved, started, ended = tl.zeros([TILE, TILE], dtype), tl.zeros([TILE], dtype), tl.zeros([TILE], dtype)

    for index in range(part // splits, num_rows, groups):
        row = tl.cast(index, tl.int64)
        first, length = extent(offsets, row, width)
        row_value, row_last = tl.load(value + row), tl.load(last + row)
        weight = tl.full([], 1, dtype) if weights is None else tl.load(weights + row * weight_stride).to(dtype)
        weight = nan_unless(row_value == row_value, tl.where(tl.abs(row_value) == INF, 0.0, weight))
        for block in range(part % splits * STEPS, length, splits * STEPS):
            time = block + tl.arange(0, STEPS)
            steps = first + time
            before = tl.load(previous + steps, time < length, DROPPED)
            kept = before != DROPPED
            peak, scale = _normalizer(filtered, future, steps, kept, num_tags, TILE)
            onward = _load_steps(future, steps, kept, targets, num_tags)
            gradient = tl.exp((_load_steps(filtered, steps, kept, targets, num_tags) + onward) - peak) * scale
            if tags is not None:
                observed = tl.load(tags + steps, kept, -1)[:, None] == targets[None, :]
                gradient -= observed.to(dtype)
            gradient = tl.where(kept[:, None], gradient * weight, 0.0)
            tl.store(
                marginals + steps[:, None] * num_tags + targets[None, :],
                gradient,
                (time < length)[:, None] & writes[None, :],
            )

            if counts is not None:
                started += pick(gradient, before[:, None], FIRST)
                ended += pick(gradient, time[:, None], row_last)
                source = _load_steps(filtered, first + before, before >= 0, sources, num_tags)
                emission = (
                    _load_steps(emissions, steps, before >= 0, targets, num_tags)
                    - tl.load(shifts + steps, kept, 0.0)[:, None]
                )
                moves = load_tile(
                    transitions + row * matrices_per_row * num_tags * num_tags, sources, targets, num_tags
                )
                difference = _expected_moves(source, moves, emission, onward - peak, scale, STEPS, LOG_FLOOR)
                if tags is not None:
                    left = sources[:, None] == tl.load(tags + first + before, before >= 0, -1)[None, :]
                    difference -= tl.dot(left.to(dtype), observed.to(dtype), input_precision="ieee", out_dtype=dtype)
                moved += difference * weight

    if counts is not None:
        table = counts + part.to(tl.int64) * (num_tags + 2) * num_tags + targets
        tl.store(
            table[None, :] + sources[:, None] * num_tags,
            moved,
            (sources < num_tags)[:, None] & (targets < num_tags)[None, :],
        )
        tl.store(table + num_tags * num_tags, started, writes)
        tl.store(table + (num_tags + 1) * num_tags, ended, writes)

"""Variable elimination, as the plan's ``Program`` lays it out. One program takes an example through all the steps."""

import triton
import triton.language as tl

from gendisc_torch.graph.backends.triton_cuda.propagation import gather
from gendisc_torch.kernels.log_blocks import INF, finite
from gendisc_torch.kernels.triton_jit import Block, Blocks, Pointer, Size, kernel


@triton.jit
def _read_step(steps: Pointer, number: Block) -> Blocks:
    """Return the columns of ``Program.steps`` after the first."""
    own = steps + 7 * number
    return tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)


@triton.jit
def _sum_rows(
    joint: Pointer, order: Pointer, sums: Pointer, count: Block, length: Block, ROWS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Set sums[i] = sum_j joint[order[i, j]]."""
    for first in range(0, count, ROWS):
        rows, total = first + tl.arange(0, ROWS), tl.zeros([ROWS, TILE // ROWS], tl.float64)
        for done in range(0, length, TILE // ROWS):
            columns = done + tl.arange(0, TILE // ROWS)[None, :]
            inside = (rows < count)[:, None] & (columns < length)
            total += gather(joint, tl.load(order + rows[:, None] * length + columns, inside, 0), inside, 0.0)
        tl.store(sums + rows, tl.sum(total, 1), rows < count)


@triton.jit
def _add_terms(
    tables: Pointer, terms: Pointer, patterns: Pointer, first: Block, stop: Block, entries: Block, inside: Block
) -> Block:
    joint = tl.zeros(entries.shape, tl.float64)
    for term in range(first, stop):
        within = tl.load(patterns + tl.load(terms + 3 * term + 1) + entries, inside, 0)
        joint += gather(tables + tl.load(terms + 3 * term), within, inside, 0.0)
    return joint


@kernel
def eliminate_kernel(
    tables: Pointer,
    joints: Pointer,
    values: Pointer,
    shares: Pointer,
    steps: Pointer,
    terms: Pointer,
    patterns: Pointer,
    num_steps: Size,
    num_states: Size,
    table_entries: Size,
    joint_entries: Size,
    MAXIMUM: tl.constexpr,
    PARTS: tl.constexpr,
    STATES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Put each step's sum in ``joints``, its result in ``tables``, and the tables' marginals in any ``shares``.

    With two ``PARTS``, each example's part of those three is followed by its derivative along some direction.
    """
    row, states = tl.program_id(0).to(tl.int64), tl.arange(0, STATES)[:, None]
    tables += row * PARTS * table_entries
    joints += row * PARTS * joint_entries
    value = tl.zeros([], tl.float64)
    for number in range(num_steps):
        size, first, stop, result, place, root = _read_step(steps, number)
        for done in range(0, size, TILE // STATES):
            columns = done + tl.arange(0, TILE // STATES)
            entries, inside = states * size + columns[None, :], (states < num_states) & (columns < size)[None, :]
            joint = tl.where(inside, _add_terms(tables, terms, patterns, first, stop, entries, inside), -INF)
            peak = tl.max(joint, 0)
            mass = tl.exp(joint - finite(peak)[None, :])
            total = tl.sum(mass, 0)
            tl.store(joints + place + entries, joint, inside)
            tl.store(tables + result + columns, peak if MAXIMUM else peak + tl.log(total), columns < size)
            if PARTS == 2:
                slope = _add_terms(tables + table_entries, terms, patterns, first, stop, entries, inside)
                mean = tl.sum(mass * slope, 0) / tl.maximum(total, 0.5)
                tl.store(joints + joint_entries + place + entries, slope - mean[None, :], inside)
                tl.store(tables + table_entries + result + columns, mean, columns < size)
        tl.debug_barrier()
        if root != 0:
            value += tl.load(tables + result)
    tl.store(values + row, value)

    if shares is not None:
        shares += row * PARTS * table_entries
        for back in range(num_steps):
            size, first, stop, result, place, root = _read_step(steps, num_steps - 1 - back)
            for done in range(0, size * num_states, TILE):
                own = done + tl.arange(0, TILE)
                real, column, sums = own < size * num_states, result + own % size, joints + place + own
                conditional = tl.exp(tl.load(sums, real, 0.0) - finite(tl.load(tables + column, real, 0.0)))
                weight = tl.where(root != 0, tl.where(value == -INF, 0.0, 1.0), tl.load(shares + column, real, 0.0))
                tl.store(sums, conditional * weight, real)
                if PARTS == 2:
                    change = tl.where(root != 0, 0.0, tl.load(shares + table_entries + column, real, 0.0))
                    change += weight * tl.load(sums + joint_entries, real, 0.0)
                    tl.store(sums + joint_entries, conditional * change, real)
            tl.debug_barrier()
            for index in range(first * PARTS, stop * PARTS):
                term, source = terms + 3 * (index // PARTS), joints + index % PARTS * joint_entries + place
                target, count = shares + index % PARTS * table_entries + tl.load(term), tl.load(term + 2)
                order, length = patterns + tl.load(term + 1) + size * num_states, size * num_states // count
                if count > 8 * length:
                    _sum_rows(source, order, target, count, length, TILE // 4, TILE)
                else:
                    _sum_rows(source, order, target, count, length, 8, TILE)
            tl.debug_barrier()


@kernel
def trace_kernel(
    joints: Pointer,
    noise: Pointer,
    labels: Pointer,
    steps: Pointer,
    members: Pointer,
    num_rows: Size,
    num_steps: Size,
    num_states: Size,
    width: Size,
    joint_entries: Size,
    STATES: tl.constexpr,
) -> None:
    """Go back over the steps, and give each variable its best state given the later ones, after adding ``noise``."""
    draw, states, places = tl.program_id(0).to(tl.int64), tl.arange(0, STATES), tl.arange(0, 32)
    joints += draw % num_rows * joint_entries
    labels += draw * num_steps
    for back in range(num_steps):
        number = num_steps - 1 - back
        variable, step = tl.load(steps + 7 * number), _read_step(steps, number)
        size, place = step[0], step[4]
        others = tl.load(members + 2 * number * width + places, places < width, 0)
        strides = tl.load(members + (2 * number + 1) * width + places, places < width, 0)
        entry = tl.sum(tl.load(labels + others, strides != 0, 0) * strides, 0)
        scores = tl.load(joints + place + states * size + entry, states < num_states, -INF)
        if noise is not None:
            scores += tl.load(noise + (draw * num_steps + variable) * num_states + states, states < num_states, 0.0)
        tl.store(labels + variable, tl.minimum(tl.argmax(scores, 0), num_states - 1))
        tl.debug_barrier()

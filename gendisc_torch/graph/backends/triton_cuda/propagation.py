"""Belief propagation over pairs, in log space. A tile is states by slots, and its lanes lie along the slots.

All iterations are one launch. A team of programs shares an example, and meets twice in each iteration. Totals are
gathered and no sum is atomic, so a second run gives the same bits.
"""

import triton
import triton.language as tl

from gendisc_torch.graph.backends import interface
from gendisc_torch.kernels.log_blocks import INF, finite
from gendisc_torch.kernels.triton_jit import Block, Blocks, Pointer, Size, kernel

UNDECIDED, QUEUED = tl.constexpr(interface.UNDECIDED), tl.constexpr(interface.QUEUED)


@triton.jit
def gather(base: Pointer, offsets: Block, inside: Block, other: Block) -> Block:
    """Load a tile. Triton lays lanes along the axis that it takes for contiguous, which must not be the states'.

    The hint cannot widen a load, since no pointer is known to be aligned.
    """
    return tl.load(tl.max_contiguous(base + offsets, [1, 2]), inside, other)


@triton.jit
def _meet(arrivals: Pointer, meeting: Block) -> None:
    """Wait until the whole team has come to its ``meeting``-th meeting. All that it wrote can then be read."""
    tl.debug_barrier()
    if tl.num_programs(1) > 1:
        arrived = tl.atomic_add(arrivals, 1, sem="acq_rel") + 1
        while arrived < meeting * tl.num_programs(1):
            arrived = tl.atomic_add(arrivals, 0, sem="acquire")
        tl.debug_barrier()


@triton.jit
def _sum_messages(
    unary: Pointer,
    own: Blocks,
    by_variable: Pointer,
    bounds: Pointer,
    sizes: Blocks,
    STATES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    values, totals = own
    num_states, num_variables, num_slots, _ = sizes
    states = tl.arange(0, STATES)[:, None]
    for first in range(tl.program_id(1) * BLOCK, num_variables, tl.num_programs(1) * BLOCK):
        variables = first + tl.arange(0, BLOCK)[None, :]
        begin = tl.load(bounds + variables, variables < num_variables, 0)
        degree = tl.load(bounds + variables + 1, variables < num_variables, 0) - begin
        inside = (states < num_states) & (variables < num_variables)
        total = tl.load(unary + states * num_variables + variables, inside, 0.0)
        for done in range(0, tl.max(degree), 4):
            for step in tl.static_range(4):  # so that several loads are in flight
                slots = tl.load(by_variable + begin + done + step, done + step < degree, 0)
                total += gather(values, states * num_slots + slots, inside & (done + step < degree), 0.0)
        tl.store(totals + states * num_variables + variables, total, inside)


@triton.jit
def _cavities(own: Blocks, states: Block, slots: Block, variables: Block, inside: Block, sizes: Blocks) -> Block:
    message = gather(own[0], states * sizes[2] + slots, inside, 0.0)
    return gather(own[1], states * sizes[1] + variables, inside, -INF) - finite(message)


@triton.jit
def _update(
    own: Blocks,
    back: Blocks,
    graph: Blocks,
    mask: Pointer,
    mask_offset: Block,
    sizes: Blocks,
    damping: Block,
    MODE: tl.constexpr,
    STATES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Block:
    """Update this program's slots in place, and return the largest change.

    Forward, message[y] = logsumexp_x(table[y, x] + the other slot's cavity[x]), or the maximum.
    Back, value[x] = sum_y softmax_x(table[x, y] + this slot's cavity[x]) times the other message's gradient[y].
    """
    scopes, tables, table_of = graph
    num_states, _, num_slots, num_tables = sizes
    states, change = tl.arange(0, STATES)[:, None], tl.zeros([BLOCK], tables.dtype.element_ty)
    for first in range(tl.program_id(1) * BLOCK, num_slots, tl.num_programs(1) * BLOCK):
        slots = first + tl.arange(0, BLOCK)[None, :]
        live = slots < num_slots
        senders, receivers = tl.load(scopes + (slots ^ 1), live, 0), tl.load(scopes + slots, live, 0)
        index = tl.load(table_of + (slots >> 1), live, 0)
        if mask is not None:
            live &= (tl.load(mask + mask_offset + senders) != 0) & (tl.load(mask + mask_offset + receivers) != 0)
        inside = (states < num_states) & live
        old = tl.load(own[0] + states * num_slots + slots, inside, 0.0)
        if MODE == "back":
            cavity, leading = _cavities(back, states, slots, receivers, inside, sizes), (slots & 1) == 0
        else:
            cavity, leading = _cavities(own, states, slots ^ 1, senders, inside, sizes), (slots & 1) == 1
        entries = index + states * tl.where(leading, num_states * num_tables, num_tables)
        stride = tl.where(leading, num_tables, num_states * num_tables)

        new = tl.full([STATES, BLOCK], 0.0 if MODE == "back" else -INF, old.dtype)
        for to in range(num_states):
            joint = cavity + gather(tables, entries + to * stride, inside, 0.0)
            peak = tl.max(joint, 0)[None, :]
            mass = tl.exp(joint - finite(peak))
            total = tl.sum(mass, 0)[None, :]
            if MODE == "back":
                gradient = gather(back[2], to * num_slots + (slots ^ 1), live, 0.0)
                gradient += finite(_cavities(own, to, slots ^ 1, senders, live, sizes))
                new += mass * (gradient / tl.maximum(total, 0.5))
            else:
                new = tl.where(states == to, peak if MODE == "max" else peak + tl.log(total), new)
        new -= (tl.sum(new, 0) / num_states if MODE == "back" else finite(tl.max(new, 0)))[None, :]

        moved = tl.abs(new - old) / (1 + tl.abs(new))
        moved = tl.where(inside & (new != old), tl.where(moved < 1, moved, 1.0), 0.0)
        change = tl.maximum(change, tl.max(moved, 0))
        tl.debug_barrier()  # the thread of the factor's other slot reads this one
        tl.store(own[0] + states * num_slots + slots, new + damping * (finite(old) - finite(new)), inside)
    return tl.max(change, 0)


@kernel
def propagate_kernel(
    unary: Pointer,
    scopes: Pointer,
    tables: Pointer,
    table_of: Pointer,
    by_variable: Pointer,
    bounds: Pointer,
    mask: Pointer,
    fixed_values: Pointer,
    fixed_totals: Pointer,
    gradients: Pointer,
    values: Pointer,
    totals: Pointer,
    iterations: Pointer,
    residuals: Pointer,
    arrivals: Pointer,
    changes: Pointer,
    num_rows: Size,
    num_states: Size,
    num_variables: Size,
    num_slots: Size,
    table_rows: Size,
    num_tables: Size,
    damping: tl.float32,
    max_iter: Size,
    tol: tl.float32,
    MODE: tl.constexpr,
    STATES: tl.constexpr,
    BLOCK: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    """``MODE`` is "sum", "max" or "back". Only the last reads the fixed point and the gradients."""
    members, team = tl.arange(0, MEMBERS), tl.num_programs(1)
    sizes = (num_states, num_variables, num_slots, num_tables)
    for example in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        row = tl.cast(example, tl.int64)
        slot, variable = row * num_states * num_slots, row * num_states * num_variables
        own, back = (values + slot, totals + variable), (fixed_values + slot, fixed_totals + variable, gradients + slot)
        graph = (scopes, tables + row % table_rows * num_states * num_states * num_tables, table_of)
        iteration, residual, going = tl.zeros([], tl.int64), tl.full([], float("inf"), unary.dtype.element_ty), True
        while going:
            _sum_messages(unary + variable, own, by_variable, bounds, sizes, STATES, BLOCK)
            going = (iteration < max_iter) & (residual >= tol)
            if going:
                _meet(arrivals + row, 2 * iteration + 1)
                change = _update(own, back, graph, mask, row * num_variables, sizes, damping, MODE, STATES, BLOCK)
                tl.store(changes + row * team + tl.program_id(1), change)
                _meet(arrivals + row, 2 * iteration + 2)
                residual = tl.max(tl.load(changes + row * team + members, members < team, 0.0), 0)
                iteration += 1
        tl.store(iterations + row, iteration)
        tl.store(residuals + row, residual)


@kernel
def settle_kernel(
    totals: Pointer,
    values: Pointer,
    scopes: Pointer,
    tables: Pointer,
    table_of: Pointer,
    by_variable: Pointer,
    bounds: Pointer,
    mask: Pointer,
    labels: Pointer,
    stacks: Pointer,
    num_states: Size,
    num_variables: Size,
    num_slots: Size,
    table_rows: Size,
    num_tables: Size,
    slack: tl.float32,
    STATES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program walks an example's tied variables. It looks for the next root a block at a time."""
    row, states = tl.program_id(0).to(tl.int64), tl.arange(0, STATES)
    real = states < num_states
    totals += (row * num_states + states) * num_variables
    values += (row * num_states + states) * num_slots
    tables += row % table_rows * num_states * num_states * num_tables
    labels += row * num_variables
    stacks += row * num_variables
    stop = num_variables
    while stop > 0:
        places = stop - BLOCK + tl.arange(0, BLOCK)
        root = tl.max(tl.where(tl.load(labels + places, places >= 0, 0) == UNDECIDED, places, -1), 0)
        stop, depth = tl.where(root < 0, stop - BLOCK, root), (root >= 0).to(tl.int32)
        tl.store(stacks, root)
        tl.debug_barrier()
        while depth > 0:
            depth -= 1
            variable = tl.load(stacks + depth)
            scores = tl.load(totals + variable, real, -INF)
            for place in range(tl.load(bounds + variable), tl.load(bounds + variable + 1)):
                slot = tl.load(by_variable + place)
                other = tl.load(scopes + (slot ^ 1))
                label = tl.load(labels + other)
                if mask is not None:
                    label = tl.where(tl.load(mask + row * num_variables + other) != 0, label, QUEUED)
                tl.debug_barrier()
                if label == UNDECIDED:
                    tl.store(labels + other, QUEUED)
                    tl.store(stacks + depth, other)
                    depth += 1
                elif label >= 0:
                    entries = tl.where((slot & 1) == 1, label * num_states + states, states * num_states + label)
                    score = tl.load(tables + entries * num_tables + tl.load(table_of + (slot >> 1)), real, 0.0)
                    scores += score - finite(tl.load(values + slot, real, 0.0))
                tl.debug_barrier()
            tl.store(
                labels + variable,
                tl.min(tl.where(scores >= tl.max(scores, 0) - slack, states, num_states), 0) % num_states,
            )
            tl.debug_barrier()

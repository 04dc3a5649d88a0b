"""Belief propagation over pairs, in log space. A lane is a slot, so vectors are full however few the examples.

``graph`` holds the arrays of ``PairList``, and then the mask, which is empty if there is none. ``back`` holds a fixed
point's values and totals and the gradient in the former for ``propagate_back``, and else empty arrays.
"""

from math import inf
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gendisc_torch.graph.backends.interface import QUEUED, UNDECIDED
from gendisc_torch.kernels.elementary import exp, log
from gendisc_torch.kernels.log_vectors import finite
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.simd import (
    LANES,
    Vector,
    full,
    lanewise,
    largest,
    load,
    load_scores,
    maximum,
    minimum,
    store,
    store_scores,
    where,
)

SPAN = 512
"""Slots or variables in one task. It is even, so a task has both slots of a factor and can update them in place."""

Graph = tuple[Array, ...]


@inline
def log_of_mass(mass: Vector) -> Vector:
    """Return the log, or something finite for 0. Unlike ``log`` it keeps a NaN."""
    return log(mass) + mass * 0.0


@inline
def _counts(graph: Graph, row: int, slot: int) -> bool:
    """Return whether both variables of a slot's factor are kept."""
    scopes, mask = graph[0], graph[5]
    return mask.size == 0 or (mask[row, scopes[slot]] and mask[row, scopes[slot ^ 1]])


@parallel
def _sum_messages(task: int, _: int, graph: Graph, unary: Array, values: Array, totals: Array, going: Array) -> None:
    (by_variable, bounds), (_, states, count) = graph[3:5], unary.shape
    spans = -(-count // SPAN)
    row, first = going[task // spans], task % spans * SPAN
    for state in range(states):
        incoming = values[row, state]
        for variable in range(np.uint64(first), np.uint64(min(first + SPAN, count))):  # unsigned indices never wrap
            total = unary[row, state, variable]
            for place in range(np.uint64(bounds[variable]), np.uint64(bounds[variable + np.uint64(1)])):
                total += incoming[np.uint32(by_variable[place])]
            totals[row, state, variable] = total


@inline
def _fetch_tables(graph: Graph, row: int, first: int, count: int, table: Array, held: int) -> int:
    """Put each lane's scores in ``table[to, from]``, unless it already holds their shared table. Return that, or -1."""
    tables, table_of = graph[1:3]
    shared = table_of[first >> 1] if table_of[first >> 1] == table_of[(first + count - 1) >> 1] else -1
    if shared < 0 or shared != held:
        own = tables[row if len(tables) > 1 else 0]
        for left in range(len(table)):
            for right in range(len(table)):
                for pair in range(np.uint64(count >> 1)):
                    score = own[left, right, np.uint32(table_of[np.uint64(first >> 1) + pair])]
                    table[left, right, 2 * np.int64(pair)] = table[right, left, 2 * np.int64(pair) + 1] = score
    return shared


@inline
def _send(table: Array, cavities: Array, column: int, fresh: Array, by_maximum: bool) -> Vector:
    """Set fresh[y] = logsumexp_x(table[y, x] + cavities[x]), or the maximum, and return the largest over y."""
    top = full(fresh, -inf)
    for to in range(len(fresh)):
        message = full(fresh, -inf)
        for state in range(len(fresh)):
            message = maximum(message, load(table, (to, state, 0)) + load(cavities, (state, column)))
        if not by_maximum:
            peak, mass = finite(message), full(fresh, 0.0)
            for state in range(len(fresh)):
                mass = mass + exp(load(table, (to, state, 0)) + load(cavities, (state, column)) - peak)
            message = message + log_of_mass(mass)
        store(fresh, (to, 0), message)
        top = maximum(top, message)
    return top


@inline
def _send_back(table: Array, cavities: Array, gradients: Array, column: int, fresh: Array, mass: Array) -> Vector:
    """Set fresh[x] = sum_y softmax_x(table[x, y] + cavities[x]) gradients[y], and return its mean over x."""
    states, mean = len(fresh), full(fresh, 0.0)
    for state in range(states):
        store(fresh, (state, 0), 0.0)
    for other in range(states):
        peak, total = full(fresh, -inf), full(fresh, 0.0)
        for state in range(states):
            peak = maximum(peak, load(table, (state, other, 0)) + load(cavities, (state, column)))
        for state in range(states):
            own = exp(load(table, (state, other, 0)) + load(cavities, (state, column)) - finite(peak))
            store(mass, (state, 0), own)
            total = total + own
        weight = load(gradients, (other, column)) / maximum(total, 0.5)
        for state in range(states):
            store(fresh, (state, 0), load(fresh, (state, 0)) + weight * load(mass, (state, 0)))
        mean = mean + weight * total
    return mean / states


@intrinsic
def _swap_pairs(_: Any, vector: Any) -> Any:
    """Give each lane the value of its factor's other slot."""
    order = ir.VectorType(ir.IntType(32), LANES)([lane ^ 1 for lane in range(LANES)])
    return lanewise(lambda builder, value: builder.shuffle_vector(value, value, order), vector)


@inline
def _fetch_cavities(scopes: Array, values: Array, totals: Array, first: int, swap: bool, into: Array) -> None:
    """Gather the cavities of the slots in ``scopes``, or with ``swap`` those of their factors' other slots."""
    for state in range(len(values)):
        source, target = totals[state], into[state]
        for place in range(len(scopes)):
            target[place] = source[np.uint32(scopes[place])]
    for state in range(len(values)):
        for column in range(0, len(scopes), LANES):
            cavity = load(into, (state, column)) - finite(load_scores(values, (state, first + column)))
            store(into, (state, column), _swap_pairs(cavity) if swap else cavity)


@parallel
def _update(
    task: int,
    worker: int,
    graph: Graph,
    back: tuple[Array, ...],
    values: Array,
    totals: Array,
    going: Array,
    changes: Array,
    room: tuple[Array, ...],
    damping: float,
    by_maximum: bool,
) -> None:
    (_, states, slots), spans = values.shape, changes.shape[1]
    row, first = going[task // spans], task % spans * SPAN
    count = min(SPAN, slots - first)
    cavities, table, fresh, live = room[0][worker], room[1][worker], room[2][worker], room[3][worker]
    scopes = graph[0][first : first + count]
    _fetch_cavities(scopes, values[row], totals[row], first, True, cavities[0])
    if back[0].size:
        _fetch_cavities(scopes, back[0][row], back[1][row], first, False, cavities[1])
        for state in range(states):
            for column in range(0, count, LANES):
                given = _swap_pairs(load_scores(back[2], (row, state, first + column)))
                store(cavities, (0, state, column), load(cavities, (0, state, column)) + given)
    live[:count], live[count:], held = 1, 0, -1
    for place in range(0, count if graph[5].size else 0, 2):
        live[place] = live[place + 1] = _counts(graph, row, first + place)

    change = full(values, 0.0)
    for column in range(0, count, LANES):
        held = _fetch_tables(graph, row, first + column, min(LANES, count - column), table, held)
        if back[0].size:
            shift = _send_back(table, cavities[1], cavities[0], column, fresh[0], fresh[1])
        else:
            shift = finite(_send(table, cavities[0], column, fresh[0], by_maximum))
        counted = load(live, (column,)) > 0.0
        for state in range(states):
            new = where(counted, load(fresh, (0, state, 0)) - shift, 0.0)
            old = where(counted, load_scores(values, (row, state, first + column)), 0.0)
            moved = minimum(maximum(new - old, old - new) / (1.0 + maximum(new, 0.0 - new)), 1.0)
            change = maximum(change, where(new == old, 0.0, moved))
            store_scores(values, (row, state, first + column), new + (finite(old) - finite(new)) * damping)
    changes[row, task % spans] = largest(change)


@kernel
def propagate_kernel(
    graph: Graph,
    back: tuple[Array, ...],
    unary: Array,
    values: Array,
    totals: Array,
    iterations: Array,
    residual: Array,
    damping: float,
    max_iter: int,
    tol: float,
    by_maximum: bool,
    threads: int,
) -> None:
    (batch, states, variables), slots = unary.shape, values.shape[2]
    changes, going, count = np.zeros((batch, -(-slots // SPAN)), unary.dtype), np.arange(batch), batch
    threads = count_workers(threads, values.size * (states + 4))
    room = (
        scratch(unary, (threads, 2, states, SPAN)),
        scratch(unary, (threads, states, states, LANES)),
        scratch(unary, (threads, 2, states, LANES)),
        scratch(unary, (threads, SPAN)),
    )
    for iteration in range(max_iter + 1):
        if iteration > 0:
            arguments = (graph, back, values, totals, going, changes, room, damping, by_maximum)
            _update(count * changes.shape[1], threads, arguments)
        _sum_messages(count * -(-variables // SPAN), threads, (graph, unary, values, totals, going))
        left = 0
        for row in going[:count]:
            iterations[row], residual[row] = iteration, 0
            for change in changes[row]:
                residual[row] = max(residual[row], change)
            if iteration == 0 or residual[row] >= tol:
                going[left], left = row, left + 1
        count = left
        if count == 0:
            break


@kernel
def settle_kernel(graph: Graph, values: Array, totals: Array, labels: Array, slack: float) -> None:
    (scopes, tables, table_of, by_variable, bounds, _), (batch, states, variables) = graph, totals.shape
    stack, scores = np.empty(variables, np.int64), np.empty(states, totals.dtype)
    for row in range(batch):
        own = tables[row if len(tables) > 1 else 0]
        for root in range(variables - 1, -1, -1):
            stack[0], depth = root, int(labels[row, root] == UNDECIDED)
            while depth > 0:
                depth -= 1
                variable = stack[depth]
                for state in range(states):
                    scores[state] = totals[row, state, variable]
                for slot in by_variable[bounds[variable] : bounds[variable + 1]]:
                    other, index = scopes[slot ^ 1], table_of[slot >> 1]
                    label = labels[row, other] if _counts(graph, row, slot) else QUEUED
                    if label == UNDECIDED:
                        labels[row, other], stack[depth], depth = QUEUED, other, depth + 1
                    for state in range(states if label >= 0 else 0):
                        if scores[state] != -inf:
                            score = own[label, state, index] if slot & 1 else own[state, label, index]
                            scores[state] += score - values[row, state, slot]
                best, labels[row, variable] = scores.max(), 0
                for state in range(states - 1, -1, -1):
                    if scores[state] >= best - slack:
                        labels[row, variable] = state

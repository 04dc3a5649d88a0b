"""Variable elimination, as the plan's ``Program`` lays it out. A lane is an example.

Only the steps' results are kept. Their tables are summed again when they are needed, which costs less than memory does.
The scores, tables and shares have a first axis of one, or of two if each has its derivative along some direction.
"""

from math import inf

import numpy as np

from gendisc_torch.checks import IGNORE
from gendisc_torch.graph.backends.numba_cpu.propagation import log_of_mass
from gendisc_torch.kernels.elementary import exp
from gendisc_torch.kernels.log_vectors import finite
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.simd import LANES, Vector, full, load, load_scores, maximum, store, store_scores, where

Program = tuple[Array, ...]


@inline
def _joint(program: Program, tables: Array, first: int, stop: int, entry: int) -> Vector:
    """Return one entry of the sum of a step's terms."""
    terms, patterns, joint = program[1], program[2], full(tables, 0.0)
    for term in range(np.uint64(first), np.uint64(stop)):
        joint = joint + load_scores(tables, (terms[term, 0] + patterns[np.uint64(terms[term, 1] + entry)], 0))
    return joint


@inline
def _eliminate(program: Program, parts: Array, column: Array, value: Array, by_maximum: bool) -> None:
    """Put each step's result in its place among the tables."""
    tables, total = parts[0], full(value, 0.0)
    for step in program[0]:
        size, first, stop, result, root = step[1], step[2], step[3], step[4], step[6]
        for entry in range(size):
            peak, mass, slope = full(value, -inf), full(value, 0.0), full(value, 0.0)
            for state in range(len(column)):
                joint = _joint(program, tables, first, stop, state * size + entry)
                store(column, (state, 0), joint)
                peak = maximum(peak, joint)
            if not by_maximum:
                for state in range(len(column)):
                    own = exp(load(column, (state, 0)) - finite(peak))
                    mass = mass + own
                    if len(parts) > 1:
                        slope = slope + own * _joint(program, parts[1], first, stop, state * size + entry)
                peak = peak + log_of_mass(mass)
            store_scores(tables, (result + entry, 0), peak)
            if len(parts) > 1:
                store_scores(parts, (1, result + entry, 0), slope / maximum(mass, 0.5))
            total = total + peak if root else total
    store_scores(value, (0,), total)


@inline
def _add_to_terms(program: Program, shares: Array, first: int, stop: int, entry: int, share: Vector) -> None:
    terms, patterns = program[1:3]
    for term in range(np.uint64(first), np.uint64(stop)):
        place = (terms[term, 0] + patterns[np.uint64(terms[term, 1] + entry)], 0)
        store_scores(shares, place, load_scores(shares, place) + share)


@inline
def _spread(program: Program, tables: Array, shares: Array, states: int, value: Array) -> None:
    """Go back over the steps, and hand the marginal of each one's result on to its terms."""
    for part in range(len(shares)):
        for entry in range(shares.shape[1]):
            store_scores(shares, (part, entry, 0), 0.0)
    possible = where(load_scores(value, (0,)) == -inf, 0.0, full(value, 1.0))
    for step in program[0][::-1]:
        size, first, stop, result, root = step[1], step[2], step[3], step[4], step[6]
        for entry in range(size):
            norm = finite(load_scores(tables, (0, result + entry, 0)))
            weight = possible if root else load_scores(shares, (0, result + entry, 0))
            for own in range(entry, states * size, size):
                conditional = exp(_joint(program, tables[0], first, stop, own) - norm)
                _add_to_terms(program, shares[0], first, stop, own, conditional * weight)
                if len(tables) > 1:
                    slope = _joint(program, tables[1], first, stop, own) - load_scores(tables, (1, result + entry, 0))
                    change = weight * slope + load_scores(shares, (1, result + entry, 0))
                    _add_to_terms(program, shares[1], first, stop, own, conditional * change)


@inline
def _trace(program: Program, tables: Array, lane: int, states: int, noise: Array, labels: Array) -> None:
    """Go back over the steps, and give each variable its best state given the later ones, after adding ``noise``."""
    steps, terms, patterns, members = program
    for number in range(len(steps) - 1, -1, -1):
        step, entry, best = steps[number], 0, -inf
        for place in range(members.shape[2]):
            entry += labels[members[number, 0, place]] * members[number, 1, place]
        labels[step[0]] = 0
        for state in range(states):
            score = noise[step[0], state] if noise.size else 0.0
            for term in range(step[2], step[3]):
                score += tables[terms[term, 0] + patterns[terms[term, 1] + state * step[1] + entry], lane]
            if score > best:
                best, labels[step[0]] = score, state


@parallel
def _run(
    task: int,
    worker: int,
    program: Program,
    scores: Array,
    room: tuple[Array, ...],
    value: Array,
    marginals: Array,
    noise: Array,
    labels: Array,
) -> None:
    tables, shares, column = room[0][worker], room[1][worker], room[2][worker]
    first, stop = task * LANES, min((task + 1) * LANES, len(value))
    for part in range(len(scores)):
        for entry in range(scores.shape[2]):
            for row in range(first, stop):
                tables[part, entry, row - first] = scores[part, row, entry]
    _eliminate(program, tables, column, value[first:stop], labels.size > 0 and noise.size == 0)
    if marginals.size:
        _spread(program, tables, shares, len(column), value[first:stop])
        for entry in range(marginals.shape[1]):
            for row in range(first, stop):
                marginals[row, entry] = shares[-1, entry, row - first]
    for row in range(first, stop):
        for draw in range(len(labels)):
            if value[row] == -inf:
                labels[draw, row] = IGNORE
            else:
                _trace(program, tables[0], row - first, len(column), noise[draw, row], labels[draw, row])


@kernel
def eliminate_kernel(
    program: Program,
    scores: Array,
    value: Array,
    marginals: Array,
    noise: Array,
    labels: Array,
    tables: Array,
    shares: Array,
    states: int,
) -> None:
    """Fill ``value``, and ``marginals`` or ``labels`` unless they are empty. Labels without noise are the best ones.

    ``tables`` and ``shares`` are ``(threads, parts, entries, lanes)`` room to work in.
    """
    tasks = -(-len(value) // LANES)
    threads = count_workers(len(tables), 50 * tasks * tables.shape[2] * states)
    room = tables, shares, scratch(scores, (threads, states, LANES))
    _run(tasks, threads, (program, scores, room, value, marginals, noise, labels))

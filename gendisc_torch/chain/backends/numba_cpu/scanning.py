"""The forward and backward recursions.

A step is a short chain of dependent instructions, so a task advances ``GROUP`` rows in lockstep: their
steps overlap in the processor, and their messages share one matrix product. When a row ends, the next takes its slot.
"""

from math import inf, nan
from math import log as scalar_log

import numpy as np

from gendisc_torch.chain.backends.interface import CEILING, DROPPED, FIRST
from gendisc_torch.chain.backends.numba_cpu.chains import (
    Chains,
    Lattice,
    fill_panel,
    finite,
    is_kept,
    matrix_into,
    own_row,
    padded_width,
    poisoned,
)
from gendisc_torch.kernels.elementary import exp, log
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.products import GROUP, max_product, sum_product
from gendisc_torch.kernels.simd import (
    LANES,
    Vector,
    first_lane,
    full,
    largest,
    load,
    load_scores,
    maximum,
    minimum,
    store,
    store_scores,
    total,
    where,
)


@inline
def _log_step(belief: Array, transitions: Array, block: int, best: bool) -> Vector:
    """Return logsumexp_i(belief[i] + transitions[i, block:]), or the maximum, without leaving log space."""
    peak, mass = full(belief, -inf), full(belief, 0.0)
    for source in range(len(transitions)):
        peak = maximum(peak, poisoned(load_scores(transitions, (source, block)) + belief[source]))
    if best:
        return peak
    for source in range(len(transitions)):
        mass = mass + exp((load_scores(transitions, (source, block)) + belief[source]) - finite(peak))
    return peak + log(mass)


@inline
def _absorb(emissions: Array, step: int, incoming: Array, belief: Array, mass: Array, best: bool) -> float:
    """Add a step's emissions to the incoming message, shift the sum to a maximum of 0, and return the shift."""
    peak = full(belief, -inf)
    for block in range(0, len(belief), LANES):
        peak = maximum(peak, poisoned(load(incoming, (block,)) + load_scores(emissions, (step, block))))
    shift = largest(peak)
    for block in range(0, len(belief), LANES):
        # The shift comes off the emission first: the two are close, so large emissions lose nothing.
        scores = (load_scores(emissions, (step, block)) - finite(full(belief, shift))) + load(incoming, (block,))
        scores = minimum(scores, CEILING)
        store(belief, (block,), scores)
        if not best:
            store(mass, (block,), exp(scores))
    return shift


@inline
def _close(belief: Array, end: Array, best: bool) -> float:
    """Return logsumexp(belief + end), or the maximum."""
    peak, mass = full(belief, -inf), full(belief, 0.0)
    for block in range(0, len(belief), LANES):
        peak = maximum(peak, poisoned(load(belief, (block,)) + load_scores(end, (block,))))
    top: float = largest(peak)
    if best or top == -inf:
        return top
    for block in range(0, len(belief), LANES):
        mass = mass + exp((load(belief, (block,)) + load_scores(end, (block,))) - top)
    return top + scalar_log(total(mass) * 1.0)


@inline
def _path_score(chains: Chains, lattice: Lattice, row: int) -> float:
    """Return the score of a row's tags, or NaN if one is out of range."""
    score, before = 0.0, -1
    for step in range(chains.offsets[row], chains.offsets[row + 1]):
        if lattice.previous[step] == DROPPED:
            continue
        tag = chains.tags[step]
        if not 0 <= tag < chains.emissions.shape[1]:
            return nan
        score += chains.emissions[step, tag]
        if before < 0:
            score += chains.start[own_row(chains.start, row), tag]
        else:
            score += chains.transitions[matrix_into(chains, row, step - chains.offsets[row]), before, tag]
        before = tag
    return score if before < 0 else score + chains.end[own_row(chains.end, row), before]


@inline
def _finish(chains: Chains, lattice: Lattice, row: int, value: float) -> float:
    """Turn a row's log partition into ``Messages.value``."""
    if not value < inf:
        return nan
    if len(chains.tags) == 0:
        return value
    gold = _path_score(chains, lattice, row)
    if gold == -inf:
        return inf
    return 0.0 if gold > value else value - gold


@inline
def _seek(chains: Chains, lattice: Lattice, row: int, time: int, backward: int) -> int:
    """Return the first kept time from ``time`` on, or -1. Going forward, mark the steps passed over."""
    offset = chains.offsets[row]
    while 0 <= time < chains.offsets[row + 1] - offset:
        if is_kept(chains, offset + time):
            return time
        if not backward:
            lattice.previous[offset + time] = DROPPED
        time += 1 - 2 * backward
    return -1


@inline
def _product_step(
    belief: Array, mass: Array, panel: Array, incoming: Array, block: int, floor: float, best: bool
) -> bool:
    """Send one block of a group's messages by a matrix product. Write +inf, and say so, where a sum is too small."""
    num_tags = len(panel) - 1
    if best:
        sums = max_product(belief, panel, num_tags)
        for slot in range(GROUP):
            store(incoming, (slot, block), sums[slot])
        return False
    peak, worst = load(panel, (num_tags, 0)), full(panel, -inf)
    sums = sum_product(mass, 0, panel, 0, num_tags)
    for slot in range(GROUP):
        message = where(sums[slot] > floor, log(sums[slot]) + peak, where(peak > -inf, full(panel, inf), peak))
        store(incoming, (slot, block), message)
        worst = maximum(worst, message)
    return first_lane(worst == inf) < LANES


@parallel
def _fill_panels(task: int, _: int, chains: Chains, transposed: Array, panels: Array, best: bool) -> None:
    matrices, blocks = panels.shape[1:3]
    backward, matrix, block = task // (matrices * blocks), task // blocks % matrices, task % blocks
    transitions = transposed if backward else chains.transitions
    fill_panel(panels[backward, matrix, block], transitions[matrix], block * LANES, best)


@parallel
def _scan_rows(
    task: int,
    worker: int,
    chains: Chains,
    transposed: Array,
    panels: Array,
    lattice: Lattice,
    vectors: Array,
    cursors: Array,
    parts: int,
    best: bool,
) -> None:
    """Scan one of ``parts`` runs of rows, in one direction."""
    part, backward = divmod(task, len(panels))
    next_row, stop = part * len(lattice.value) // parts, (part + 1) * len(lattice.value) // parts
    transitions, opening = (transposed, chains.end) if backward else (chains.transitions, chains.start)
    incoming, belief, mass = vectors[worker, 0], vectors[worker, 1], vectors[worker, 2]
    stored, width, matrix = incoming if backward else belief, belief.shape[1], next_row * chains.matrices_per_row
    # For each slot: its row, the time of its latest kept step, that of its next or -1, and its sum of shifts.
    rows, latest, upcoming = cursors[worker, 0], cursors[worker, 1], cursors[worker, 2]
    shifts = cursors[worker, 3].view(np.float64)
    for slot in range(GROUP):
        upcoming[slot] = -1

    running = True
    while running:
        running = False
        for slot in range(GROUP):
            while upcoming[slot] >= 0 or next_row < stop:
                if upcoming[slot] < 0:
                    row, next_row = next_row, next_row + 1
                    time = chains.offsets[row + 1] - chains.offsets[row] - 1 if backward else 0
                    rows[slot], latest[slot], shifts[slot] = row, FIRST, 0.0
                    upcoming[slot] = _seek(chains, lattice, row, time, backward)
                    for block in range(0, width, LANES):
                        store(incoming, (slot, block), load_scores(opening, (own_row(opening, row), block)))
                row, time = rows[slot], upcoming[slot]
                if time >= 0:
                    step = chains.offsets[row] + time
                    shift = _absorb(chains.emissions, step, incoming[slot], belief[slot], mass[slot], best)
                    for block in range(0, width, LANES):
                        store_scores(lattice.messages, (backward, step, block), load(stored, (slot, block)))
                    if not backward:
                        lattice.shift[step], lattice.previous[step] = shift if shift > -inf else 0.0, latest[slot]
                        shifts[slot] += shift
                    latest[slot], upcoming[slot] = time, _seek(chains, lattice, row, time + 1 - 2 * backward, backward)
                if upcoming[slot] >= 0:
                    running = True
                    break
                if not backward:
                    closing = _close(belief[slot], chains.end[own_row(chains.end, row)], best) if time >= 0 else 0.0
                    lattice.value[row], lattice.last[row] = _finish(chains, lattice, row, shifts[slot] + closing), time

        for block in range(0, width if running else 0, LANES):
            if chains.per_step or _product_step(
                belief, mass, panels[backward, matrix, block // LANES], incoming, block, chains.floor, best
            ):
                for slot in range(GROUP):
                    if upcoming[slot] >= 0 and (
                        chains.per_step or first_lane(load(incoming, (slot, block)) == inf) < LANES
                    ):
                        moves = transitions[matrix_into(chains, rows[slot], max(latest[slot], upcoming[slot]))]
                        store(incoming, (slot, block), _log_step(belief[slot], moves, block, best))


@kernel
def scan_kernel(chains: Chains, transposed: Array, lattice: Lattice, best: bool, threads: int) -> None:
    """Fill ``lattice``, in as many directions as it has room for."""
    (directions, steps, num_tags), rows, width = lattice.messages.shape, len(lattice.value), padded_width(chains)
    workers = count_workers(threads, directions * steps * (50 + num_tags * width // LANES))
    matrices = 0 if chains.per_step else len(chains.transitions)
    panels = scratch(chains.emissions, (directions, matrices, width // LANES, num_tags + 1, LANES))
    _fill_panels(directions * matrices * width // LANES, workers, (chains, transposed, panels, best))

    # More parts balance uneven rows among the workers, but a part needs several rows for each slot to keep it full.
    fewest = -(-workers // directions)
    parts = rows if matrices > 1 else min(rows, fewest * max(1, min(8, rows // (4 * GROUP * fewest))))
    vectors = scratch(chains.emissions, (workers, 4, GROUP, width))
    cursors = scratch(chains.offsets, (workers, 8, GROUP))  # the spare rows keep workers off each other's cache lines
    _scan_rows(directions * parts, workers, (chains, transposed, panels, lattice, vectors, cursors, parts, best))

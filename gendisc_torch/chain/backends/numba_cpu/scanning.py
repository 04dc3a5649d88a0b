"""The forward and backward recursions.

A step is a short chain of dependent instructions, so a task advances ``GROUP`` rows in lockstep: their
steps overlap in the processor, and their messages share one matrix product.
"""

from math import inf, nan
from math import log as scalar_log

from gendisc_torch.chain.backends.interface import CEILING, DROPPED, FIRST
from gendisc_torch.chain.backends.numba_cpu.chains import (
    GROUP,
    Array,
    Chains,
    Lattice,
    fill_panel,
    finite,
    is_kept,
    matrix_into,
    max_product,
    own_row,
    poisoned,
    sum_product,
)
from gendisc_torch.chain.backends.numba_cpu.compiling import inline, kernel, parallel
from gendisc_torch.chain.backends.numba_cpu.elementary import exp, log
from gendisc_torch.chain.backends.numba_cpu.simd import (
    LANES,
    Vector,
    any_lane,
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
    return shift  # type: ignore[no-any-return]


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


@parallel
def _fill_panels(task: int, _: int, chains: Chains, transposed: Array, panels: Array, best: bool) -> None:
    matrices, blocks = panels.shape[1:3]
    backward, matrix, block = task // (matrices * blocks), task // blocks % matrices, task % blocks
    transitions = transposed if backward else chains.transitions
    fill_panel(panels[backward, matrix, block], transitions[matrix], block * LANES, best)


@parallel
def _scan_group(
    task: int,
    worker: int,
    chains: Chains,
    transposed: Array,
    panels: Array,
    lattice: Lattice,
    vectors: Array,
    cursors: Array,
    group: int,
    best: bool,
) -> None:
    num_tags, directions = chains.emissions.shape[1], len(panels)
    backward, first_row = task % directions, task // directions * group
    rows = min(group, len(lattice.value) - first_row)
    transitions, opening = (transposed, chains.end) if backward else (chains.transitions, chains.start)
    incoming, belief, mass = vectors[worker, 0], vectors[worker, 1], vectors[worker, 2]
    # For each row: the time of its latest kept step, the time of its next or -1, and its sum of shifts.
    latest, upcoming, shifts = cursors[worker, 0], cursors[worker, 1], cursors[worker, 2].view(lattice.value.dtype)
    width, stride = belief.shape[1], 1 - 2 * backward

    for slot in range(rows):
        row = first_row + slot
        latest[slot], shifts[slot] = FIRST, 0.0
        upcoming[slot] = _seek(
            chains, lattice, row, chains.offsets[row + 1] - chains.offsets[row] - 1 if backward else 0, stride
        )
        for block in range(0, width, LANES):
            store(incoming, (slot, block), load_scores(opening, (own_row(opening, row), block)))

    while True:
        running = False
        for slot in range(rows):
            row, time = first_row + slot, upcoming[slot]
            if time < 0:
                continue
            step = chains.offsets[row] + time
            shift = _absorb(chains.emissions, step, incoming[slot], belief[slot], mass[slot], best)
            kept, messages = (incoming, lattice.future) if backward else (belief, lattice.filtered)
            for block in range(0, width, LANES):
                store_scores(messages, (step, block), load(kept, (slot, block)))
            if not backward:
                lattice.shift[step], lattice.previous[step] = shift if shift > -inf else 0.0, latest[slot]
                shifts[slot] += shift
            latest[slot], upcoming[slot] = time, _seek(chains, lattice, row, time + stride, stride)
            running |= upcoming[slot] >= 0
        if not running:
            break

        for block in range(0, width, LANES):
            unsafe = True
            if not chains.per_step:
                panel = panels[backward, matrix_into(chains, first_row, 0), block // LANES]
                unsafe = _product_step(belief, mass, panel, incoming, block, rows, chains.floor, best)
            if unsafe:
                for slot in range(rows):
                    if upcoming[slot] >= 0 and (chains.per_step or any_lane(load(incoming, (slot, block)) == inf)):
                        matrix = matrix_into(chains, first_row + slot, max(latest[slot], upcoming[slot]))
                        store(incoming, (slot, block), _log_step(belief[slot], transitions[matrix], block, best))

    if not backward:
        for slot in range(rows):
            row, value = first_row + slot, shifts[slot]
            if latest[slot] >= 0:
                value += _close(belief[slot], chains.end[own_row(chains.end, row)], best)
            lattice.value[row], lattice.last[row] = _finish(chains, lattice, row, value), latest[slot]


@inline
def _seek(chains: Chains, lattice: Lattice, row: int, time: int, stride: int) -> int:
    """Return the first kept time from ``time`` on, or -1. Going forward, mark the steps passed over."""
    offset = chains.offsets[row]
    while 0 <= time < chains.offsets[row + 1] - offset:
        if is_kept(chains, offset + time):
            return time
        if stride > 0:
            lattice.previous[offset + time] = DROPPED
        time += stride
    return -1


@inline
def _product_step(
    belief: Array, mass: Array, panel: Array, incoming: Array, block: int, rows: int, floor: float, best: bool
) -> bool:
    """Send one block of the group's messages by a matrix product, with +inf where a sum may have underflowed."""
    num_tags = len(panel) - 1
    if best:
        sums = max_product(belief, panel, num_tags)
        for slot in range(GROUP):
            store(incoming, (slot, block), sums[slot])
        return False
    peak = load(panel, (num_tags, 0))
    sums = sum_product(mass, 0, panel, 0, num_tags)
    worst = full(panel, -inf)
    for slot in range(GROUP):
        if slot < rows:
            message = where(sums[slot] > floor, log(sums[slot]) + peak, where(peak > -inf, full(panel, inf), peak))
            store(incoming, (slot, block), message)
            worst = maximum(worst, message)
    return any_lane(worst == inf)


@kernel
def scan_kernel(
    chains: Chains,
    transposed: Array,
    panels: Array,
    lattice: Lattice,
    vectors: Array,
    cursors: Array,
    group: int,
    best: bool,
) -> None:
    directions, matrices, blocks = panels.shape[:3]
    workers, groups = len(vectors), -(-len(lattice.value) // group)
    _fill_panels(directions * matrices * blocks, workers, (chains, transposed, panels, best))
    _scan_group(directions * groups, workers, (chains, transposed, panels, lattice, vectors, cursors, group, best))

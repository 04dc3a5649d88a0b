"""The forward and backward recursions.

A step is a short chain of dependent instructions, so a task advances ``GROUP`` rows in lockstep: their
steps overlap in the processor, and their messages share one matrix product. When a row ends, the next takes its slot.
"""

from math import inf, nan

import numpy as np

from gendisc_torch.chain.backends.interface import DROPPED, FIRST
from gendisc_torch.chain.backends.numba_cpu.chains import (
    Chains,
    Lattice,
    Tangent,
    fill_panel,
    fill_slope_panel,
    is_kept,
    matrix_into,
    own_row,
    padded_width,
    path_score,
    turn,
)
from gendisc_torch.chain.backends.numba_cpu.stepping import (
    BELIEF,
    INCOMING,
    MASS,
    QUANTITIES,
    SLOPE_IN,
    absorb,
    absorb_slopes,
    close,
    close_slopes,
    log_step,
    product_step,
    slope_log_step,
    slope_product_step,
)
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.products import GROUP
from gendisc_torch.kernels.simd import LANES, first_lane, load, load_scores, store, store_scores

# For each slot: its row, the time of its latest kept step, that of its next or -1, and as float64 its sums of shifts.
_ROW, _LATEST, _UPCOMING, _SHIFTS, _SLOPE_SHIFTS = range(5)


@inline
def _finish(chains: Chains, row: int, value: float) -> float:
    """Turn a row's log partition into ``Messages.value``."""
    if not value < inf:
        return nan
    if len(chains.tags) == 0:
        return value
    gold = path_score(chains, row)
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
def _open(
    chains: Chains,
    lattice: Lattice,
    tangent: Tangent | None,
    row: int,
    backward: int,
    vectors: Array,
    cursors: Array,
    slot: int,
) -> None:
    """Give a slot a new row."""
    time = chains.offsets[row + 1] - chains.offsets[row] - 1 if backward else 0
    cursors[_ROW, slot], cursors[_LATEST, slot] = row, FIRST
    cursors[_UPCOMING, slot] = _seek(chains, lattice, row, time, backward)
    cursors[_SHIFTS, slot] = cursors[_SLOPE_SHIFTS, slot] = 0
    opening = chains.end if backward else chains.start
    for block in range(0, vectors.shape[2], LANES):
        store(vectors, (INCOMING, slot, block), load_scores(opening, (own_row(opening, row), block)))
        if tangent is not None:
            along = tangent.end if backward else tangent.start
            store(vectors, (SLOPE_IN, slot, block), load_scores(along, (own_row(along, row), block)))


@inline
def _advance(
    chains: Chains,
    lattice: Lattice,
    tangent: Tangent | None,
    backward: int,
    vectors: Array,
    cursors: Array,
    slot: int,
    best: bool,
) -> bool:
    """Take in a slot's next step, and return whether its row has another. If not, finish the row."""
    row, time = cursors[_ROW, slot], cursors[_UPCOMING, slot]
    shifts, slope_shifts = cursors[_SHIFTS].view(np.float64), cursors[_SLOPE_SHIFTS].view(np.float64)
    if time >= 0:
        step, stored = chains.offsets[row] + time, INCOMING if backward else BELIEF
        shift = absorb(
            chains.emissions, step, vectors[INCOMING, slot], vectors[BELIEF, slot], vectors[MASS, slot], best
        )
        for block in range(0, vectors.shape[2], LANES):
            store_scores(lattice.messages, (backward, step, block), load(vectors, (stored, slot, block)))
        if tangent is not None:
            slope_shifts[slot] += absorb_slopes(tangent, step, backward, vectors, slot)
        if not backward:
            lattice.shift[step], lattice.previous[step] = shift if shift > -inf else 0.0, cursors[_LATEST, slot]
            shifts[slot] += shift
        cursors[_LATEST, slot] = time
        cursors[_UPCOMING, slot] = _seek(chains, lattice, row, time + 1 - 2 * backward, backward)
    if cursors[_UPCOMING, slot] < 0 and not backward:
        end = chains.end[own_row(chains.end, row)]
        closing = close(vectors[BELIEF, slot], end, best) if time >= 0 else 0.0
        lattice.value[row], lattice.last[row] = _finish(chains, row, shifts[slot] + closing), time
        if tangent is not None:
            along = tangent.end[own_row(tangent.end, row)]
            closing = close_slopes(vectors, slot, end, along, closing) if time >= 0 else 0.0
            tangent.value[row] = slope_shifts[slot] + closing
    return bool(cursors[_UPCOMING, slot] >= 0)


@inline
def _send(
    chains: Chains,
    transitions: Array,
    panels: Array,
    tangent: Tangent | None,
    backward: int,
    vectors: Array,
    cursors: Array,
    slots: int,
    worker: int,
    block: int,
    best: bool,
) -> None:
    """Work out one block of the messages into every slot's next step."""
    in_logs = chains.per_step or product_step(vectors, slots, panels[0], block, chains.floor, best)
    if tangent is not None and not chains.per_step:
        slope_product_step(vectors, panels[0], panels[1], block, len(tangent.transitions) > 0)
    for slot in range(slots if in_logs else 0):
        upcoming = cursors[_UPCOMING, slot]
        if upcoming >= 0 and (chains.per_step or first_lane(load(vectors, (INCOMING, slot, block)) == inf) < LANES):
            matrix = matrix_into(chains, cursors[_ROW, slot], max(cursors[_LATEST, slot], upcoming))
            if backward and chains.per_step:
                turn(transitions[worker], chains.transitions[matrix], block)
                if tangent is not None and len(tangent.transitions):
                    turn(tangent.transposed[worker], tangent.transitions[matrix], block)
                matrix = worker
            moves = transitions[matrix, : chains.emissions.shape[1]]
            store(vectors, (INCOMING, slot, block), log_step(vectors[BELIEF, slot], moves, block, best))
            if tangent is not None:
                along = tangent.transposed if backward else tangent.transitions
                slope_log_step(vectors, slot, moves, along, matrix, block)


@parallel
def _fill_panels(
    task: int, _: int, chains: Chains, transposed: Array, tangent: Tangent | None, panels: Array, best: bool
) -> None:
    matrices, blocks = panels.shape[1:3]
    backward, matrix, block = task // (matrices * blocks), task // blocks % matrices, task % blocks
    transitions, own = transposed if backward else chains.transitions, panels[backward, matrix, block]
    fill_panel(own[0], transitions[matrix], block * LANES, best)
    if tangent is not None and len(tangent.transitions):
        along = tangent.transposed if backward else tangent.transitions
        fill_slope_panel(own[1], own[0], along[matrix], block * LANES)


@parallel
def _scan_rows(
    task: int,
    worker: int,
    chains: Chains,
    transposed: Array,
    panels: Array,
    lattice: Lattice,
    tangent: Tangent | None,
    all_vectors: Array,
    all_cursors: Array,
    parts: int,
    best: bool,
) -> None:
    """Scan one of ``parts`` runs of rows, in one direction."""
    part, backward = divmod(task, len(panels))
    row, stop = part * len(lattice.value) // parts, (part + 1) * len(lattice.value) // parts
    vectors, cursors = all_vectors[worker], all_cursors[worker]
    transitions = transposed if backward else chains.transitions
    own = panels[backward, row if panels.shape[1] > 1 else 0]
    slots = 1 if stop - row == 1 else GROUP
    for slot in range(slots):
        cursors[_UPCOMING, slot] = -1

    running = True
    while running:
        running = False
        for slot in range(slots):
            while cursors[_UPCOMING, slot] >= 0 or row < stop:
                if cursors[_UPCOMING, slot] < 0:
                    _open(chains, lattice, tangent, row, backward, vectors, cursors, slot)
                    row += 1
                if _advance(chains, lattice, tangent, backward, vectors, cursors, slot, best):
                    running = True
                    break
        for block in range(len(own) if running else 0):
            _send(
                chains, transitions, own[block], tangent, backward, vectors, cursors, slots, worker, block * LANES, best
            )


@kernel
def scan_kernel(
    chains: Chains, transposed: Array, lattice: Lattice, tangent: Tangent | None, best: bool, threads: int
) -> None:
    """Fill ``lattice``, in as many directions as it has room for, and the slopes in ``tangent``.

    With transitions for each step, ``transposed`` is only room for each worker to turn one matrix at a time.
    """
    (directions, steps, num_tags), rows, width = lattice.messages.shape, len(lattice.value), padded_width(chains)
    workers = count_workers(threads, directions * steps * (50 + num_tags * width // LANES))
    matrices, orders = 0 if chains.per_step else len(chains.transitions), 1 if tangent is None else 2
    panels = scratch(chains.emissions, (directions, matrices, width // LANES, orders, num_tags + 1, LANES))
    _fill_panels(directions * matrices * width // LANES, workers, (chains, transposed, tangent, panels, best))

    # More parts balance uneven rows among the workers, but a part needs several rows for each slot to keep it full.
    fewest = -(-workers // directions)
    parts = rows if matrices > 1 else min(rows, fewest * max(1, min(8, rows // (4 * GROUP * fewest))))
    vectors = scratch(chains.emissions, (workers, QUANTITIES, GROUP, width))
    cursors = scratch(chains.offsets, (workers, 8, GROUP))  # the spare rows keep workers off each other's cache lines
    _scan_rows(
        directions * parts, workers, (chains, transposed, panels, lattice, tangent, vectors, cursors, parts, best)
    )

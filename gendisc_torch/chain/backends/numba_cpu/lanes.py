"""Rows, or pieces of long ones, laid side by side with one in each lane of a vector.

With few tags, a vector across the tags is mostly idle. Here each tag has a vector to itself.
"""

from math import inf
from typing import NamedTuple

import numba
import numpy as np

from gendisc_torch.chain.backends.numba_cpu.chains import Chains, is_kept, matrix_into, own_row
from gendisc_torch.kernels.elementary import exp
from gendisc_torch.kernels.log_vectors import poisoned
from gendisc_torch.kernels.numba_jit import Array, inline, uncleared
from gendisc_torch.kernels.simd import LANES, Vector, full, load, maximum, store, where

ROW, FIRST_STEP, STOP, OPENS, CLOSES = range(5)
"""What is known of a piece: its row, its steps, and whether it holds the first and the last that the row keeps."""

SIZE, OPENING, CLOSING, LIFT = range(4)
"""A vector of each: the kept steps, the last two above as 0 or 1, and what was taken off the transitions."""


class Pieces(NamedTuple):
    facts: Array  # (pieces + 1, 5), in the order of their steps. The last is empty, and fills spare lanes
    groups: Array  # (groups, LANES) the pieces that run together, which are of like length


class Lanes(NamedTuple):
    """A group of pieces. Its scores are float64 exp(score - peak), and each array's last axis is the lanes."""

    steps: Array  # (time,) those that each piece keeps
    facts: Array  # (4,)
    emissions: Array  # (time * tags,)
    moves: Array  # (tags * tags,)
    start: Array  # (tags,), 0 unless the piece opens its row
    end: Array  # (tags,), 1 unless it closes it


class Room(NamedTuple):
    """For each worker, the arrays of ``Lanes`` and two to work in."""

    steps: Array
    facts: Array
    emissions: Array
    moves: Array
    start: Array
    end: Array
    beliefs: Array  # ((time + 1) * tags,): those before the piece, and after each step
    counts: Array  # ((tags + 2) * tags,)
    used: Array  # whether it has had a group


@numba.njit(inline="always")  # pasted into an entry point, as it allocates
def make_room(workers: int, size: int, num_tags: int) -> Room:
    floats = np.empty(0)
    return Room(
        np.empty((workers, size, LANES), np.int64),
        uncleared(floats, (workers, 4, LANES)),
        uncleared(floats, (workers, size * num_tags, LANES)),
        uncleared(floats, (workers, num_tags**2, LANES)),
        uncleared(floats, (workers, num_tags, LANES)),
        uncleared(floats, (workers, num_tags, LANES)),
        uncleared(floats, (workers, max(size + 1, num_tags) * num_tags, LANES)),
        uncleared(floats, (workers, (num_tags + 2) * num_tags, LANES)),
        np.zeros(workers, np.bool_),
    )


@numba.njit(inline="always")
def kept_spans(chains: Chains) -> Array:
    """Return each row's first kept step, and the one after its last."""
    spans = np.empty((len(chains.offsets) - 1, 2), np.int64)
    for row in range(len(spans)):
        first, stop = chains.offsets[row], chains.offsets[row + 1]
        while first < stop and not is_kept(chains, first):
            first += 1
        while first < stop and not is_kept(chains, stop - 1):
            stop -= 1
        spans[row, 0], spans[row, 1] = first, stop
    return spans


@numba.njit(inline="always")
def cut(spans: Array, size: int) -> Pieces:
    """Cut the spans into pieces of at most ``size`` steps, and group those from the longest down."""
    count = 0
    for row in range(len(spans)):
        count += -((spans[row, 0] - spans[row, 1]) // size)
    facts, places, piece = np.zeros((count + 1, 5), np.int64), np.zeros(size + 1, np.int64), 0
    for row in range(len(spans)):
        for first in range(spans[row, 0], spans[row, 1], size):
            own, stop = facts[piece], min(first + size, spans[row, 1])
            own[ROW], own[FIRST_STEP], own[STOP] = row, first, stop
            own[OPENS], own[CLOSES] = first == spans[row, 0], stop == spans[row, 1]
            places[stop - first - 1] += 1
            piece += 1
    for length in range(size - 1, -1, -1):  # a counting sort: each length's place follows all that are longer
        places[length] += places[length + 1]
    groups = np.full((-(-count // LANES), LANES), count)
    for piece in range(count):
        length = facts[piece, STOP] - facts[piece, FIRST_STEP]
        groups[places[length] // LANES, places[length] % LANES] = piece
        places[length] += 1
    return Pieces(facts, groups)


@inline
def _exponentiate(scores: Array, first: int, count: int) -> Vector:
    """Turn ``count`` vectors of scores into masses, and return their peak, which is +inf if one is NaN."""
    peak = full(scores, -inf)
    for place in range(first, first + count):
        peak = maximum(peak, poisoned(load(scores, (place, 0))))
    for place in range(first, first + count):
        store(scores, (place, 0), exp(load(scores, (place, 0)) - peak))
    return peak


@inline
def _fill_moves(chains: Chains, pieces: Pieces, group: int, lanes: Lanes) -> None:
    num_tags = len(lanes.start)
    for lane in range(LANES):
        moves = chains.transitions[matrix_into(chains, pieces.facts[pieces.groups[group, lane], ROW], 0)]
        for source in range(num_tags):
            for tag in range(num_tags):
                lanes.moves[np.uint64(source * num_tags + tag), lane] = moves[source, tag]
    store(lanes.facts, (LIFT, 0), _exponentiate(lanes.moves, 0, len(lanes.moves)))


@inline
def _fill(chains: Chains, pieces: Pieces, group: int, lanes: Lanes) -> tuple[int, Vector]:
    num_tags, longest = len(lanes.start), 0
    for lane in range(LANES):
        piece, size = pieces.facts[pieces.groups[group, lane]], 0
        for step in range(max(piece[FIRST_STEP], 0), piece[STOP]):
            lanes.steps[np.uint64(size), lane] = step
            size += is_kept(chains, step)
        longest, facts = max(longest, size), lanes.facts
        facts[SIZE, lane], facts[OPENING, lane], facts[CLOSING, lane] = size, piece[OPENS], piece[CLOSES]
        for tag in range(num_tags):
            lanes.start[tag, lane] = chains.start[own_row(chains.start, piece[ROW]), tag] if piece[OPENS] else 0
            lanes.end[tag, lane] = chains.end[own_row(chains.end, piece[ROW]), tag] if piece[CLOSES] else 0
    for lane in range(LANES):
        for time in range(max(int(lanes.facts[SIZE, lane]), 0), longest):
            lanes.steps[time, lane] = 0
    for time in range(longest):
        for tag in range(num_tags):
            for lane in range(LANES):
                score = chains.emissions[np.uint64(lanes.steps[time, lane]), tag]
                lanes.emissions[np.uint64(time * num_tags + tag), lane] = score

    sizes, opening = load(lanes.facts, (SIZE, 0)), load(lanes.facts, (OPENING, 0))
    peaks = _exponentiate(lanes.start, 0, num_tags) + _exponentiate(lanes.end, 0, num_tags)
    for tag in range(num_tags):
        store(lanes.start, (tag, 0), load(lanes.start, (tag, 0)) * opening)
    for time in range(longest):
        peaks = peaks + where(sizes > time, _exponentiate(lanes.emissions, time * num_tags, num_tags), 0.0)
    return longest, peaks + (sizes - opening) * load(lanes.facts, (LIFT, 0))


@inline
def enter(chains: Chains, pieces: Pieces, group: int, room: Room, worker: int) -> tuple[Lanes, int, Vector]:
    """Return a group's lanes, the most steps in one, and the sum of the peaks that were taken off its scores."""
    lanes = Lanes(
        room.steps[worker],
        room.facts[worker],
        room.emissions[worker],
        room.moves[worker],
        room.start[worker],
        room.end[worker],
    )
    if len(chains.transitions) > 1 or not room.used[worker]:
        _fill_moves(chains, pieces, group, lanes)
        room.used[worker] = True
    longest, peaks = _fill(chains, pieces, group, lanes)
    return lanes, longest, peaks

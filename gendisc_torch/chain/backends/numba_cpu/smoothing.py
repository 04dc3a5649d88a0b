"""Smoothing of chains with few tags, from scores to marginals and counts in one call.

It stays with scaled float64 probabilities. If a sum is too small to trust, or a score is not a number, it gives up and
the general kernels take over. Only the forward pass needs watching: going back, each factor is a marginal divided by
one of the sums that were trusted.

A long row is cut as in ``chunks.py``: the pieces' transfers give the belief before each, and the future after it.
"""

from math import inf, isfinite
from typing import NamedTuple

import numpy as np

from gendisc_torch.chain.backends.numba_cpu import scaling
from gendisc_torch.chain.backends.numba_cpu.chains import Chains, is_kept, path_score
from gendisc_torch.chain.backends.numba_cpu.lanes import (
    CLOSES,
    CLOSING,
    FIRST_STEP,
    OPENS,
    ROW,
    SIZE,
    Lanes,
    Pieces,
    Room,
    cut,
    enter,
    kept_spans,
    make_room,
)
from gendisc_torch.kernels.elementary import log
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, uncleared
from gendisc_torch.kernels.simd import LANES, full, load, minimum, store, total, where

MOST_TAGS, ALWAYS_QUICKER = 20, 8
"""Between the two, the shape decides whether this or the general kernels are quicker."""

_FLOOR = 1e-80
"""The least sum that is trusted. Beside the product of three, what underflows is still nothing."""

_WHOLE, _PIECE = 2**14, 500
"""The most scores in a row that is left whole, and in a piece of one that is cut. A group's then stay in the cache."""

_EACH_GROUP, _EACH_PIECE, _EACH_ROW = range(3)


class Results(NamedTuple):
    values: Array  # (pieces + 1,)
    marginals: Array  # (steps, tags), or empty
    tables: Array  # (any, (tags + 2) * tags), or empty
    table_for: int  # what has a table of its own


@parallel
def _transfer(group: int, worker: int, chains: Chains, pieces: Pieces, room: Room, transfers: Array) -> None:
    (lanes, longest, _), num_tags = enter(chains, pieces, group, room, worker), transfers.shape[1]
    sums = room.counts[worker]
    scaling.transfer(lanes, sums, room.beliefs[worker], longest)
    for lane in range(LANES):
        for source in range(num_tags):
            for tag in range(num_tags):
                transfers[pieces.groups[group, lane], source, tag] = sums[source * num_tags + tag, lane]


@parallel
def _link(backward: int, _: int, pieces: Pieces, transfers: Array, links: Array) -> None:
    """Carry a belief forward through the transfers, or the future backward. Each starts as ones."""
    count, own = len(transfers) - 1, links[backward]
    for index in range(count):
        piece = count - 1 - index if backward else index
        if pieces.facts[piece, OPENS if backward else CLOSES]:
            continue
        onward, mass = own[piece + 1 - 2 * backward], 0.0
        for tag in range(len(onward)):
            message = 0.0
            for source in range(len(onward)):
                move = transfers[piece, tag, source] if backward else transfers[piece, source, tag]
                message += own[piece, source] * move
            onward[tag], mass = message, mass + message
        for tag in range(len(onward)):
            onward[tag] /= mass


@inline
def _finish_lane(chains: Chains, piece: Array, lanes: Lanes, lane: int, counts: Array) -> None:
    """Take off what the tags show, if there are any, and count the row's first and last tags."""
    num_tags, size, before = len(lanes.start), int(lanes.facts[SIZE, lane]), -1
    if len(chains.tags) and size and not piece[OPENS]:
        step = piece[FIRST_STEP] - 1
        while not is_kept(chains, step):
            step -= 1
        before = chains.tags[step]
    for time in range(size if len(chains.tags) else 0):
        tag = chains.tags[np.uint64(lanes.steps[time, lane])]
        lanes.emissions[np.uint64(time * num_tags + tag), lane] -= 1
        if before >= 0:
            counts[np.uint64(before * num_tags + tag), lane] -= 1
        before = tag
    for tag in range(num_tags if piece[OPENS] else 0):
        counts[num_tags**2 + tag, lane] = lanes.emissions[tag, lane]
    for tag in range(num_tags if piece[CLOSES] else 0):
        counts[num_tags**2 + num_tags + tag, lane] = lanes.emissions[(size - 1) * num_tags + tag, lane]


@inline
def _hand_in(pieces: Pieces, group: int, lanes: Lanes, counts: Array, results: Results) -> None:
    if results.table_for == _EACH_GROUP:
        for place in range(len(counts)):
            results.tables[group, place] = total(where(load(lanes.facts, (SIZE, 0)) > 0, load(counts, (place, 0)), 0.0))
        return
    for lane in range(LANES):
        piece = pieces.groups[group, lane]
        table = pieces.facts[piece, ROW] if results.table_for == _EACH_ROW else piece
        for place in range(len(counts) if lanes.facts[SIZE, lane] else 0):
            results.tables[table, place] = counts[place, lane]


@parallel
def _smooth(
    group: int, worker: int, chains: Chains, pieces: Pieces, room: Room, links: Array, weights: Array, results: Results
) -> None:
    (lanes, longest, peaks), members = enter(chains, pieces, group, room, worker), pieces.groups[group]
    num_tags, beliefs, counts = len(lanes.start), room.beliefs[worker], room.counts[worker]
    for lane in range(LANES):
        for tag in range(num_tags):
            beliefs[tag, lane] = 0 if pieces.facts[members[lane], OPENS] else links[0, members[lane], tag]
            lanes.end[tag, lane] *= links[1, members[lane], tag]
    (logs, least), remaining = scaling.forward(lanes, beliefs, longest), full(beliefs, 0.0)
    for tag in range(num_tags):
        remaining = remaining + load(beliefs, (longest * num_tags + tag, 0)) * load(lanes.end, (tag, 0))
    value = peaks + logs + log(remaining) * load(lanes.facts, (CLOSING, 0))
    # The counts are not yet in use, so one of their vectors carries the values out, and the weights in.
    store(counts, (0, 0), where(minimum(least, remaining) > _FLOOR, value, np.nan))
    for lane in range(LANES):
        results.values[members[lane]] = counts[0, lane]
        counts[0, lane] = weights[pieces.facts[members[lane], ROW]] if len(weights) else 1.0
    if len(results.marginals) == 0:
        return

    for tag in range(num_tags):
        store(lanes.end, (tag, 0), load(lanes.end, (tag, 0)) * (load(counts, (0, 0)) / remaining))
    if len(results.tables):  # each call is compiled for its own constant
        scaling.backward(lanes, beliefs, longest, counts, True)
    else:
        scaling.backward(lanes, beliefs, longest, counts, False)
    for lane in range(LANES):
        _finish_lane(chains, pieces.facts[members[lane]], lanes, lane, counts)
    for time in range(longest):
        for lane in range(LANES):
            for tag in range(num_tags if time < lanes.facts[SIZE, lane] else 0):
                marginal = lanes.emissions[np.uint64(time * num_tags + tag), lane]
                results.marginals[np.uint64(lanes.steps[time, lane]), tag] = marginal
    if len(results.tables):
        _hand_in(pieces, group, lanes, counts, results)


@parallel
def _score_tags(part: int, _: int, chains: Chains, gold: Array, parts: int) -> None:
    for row in range(part * len(gold) // parts, (part + 1) * len(gold) // parts):
        gold[row] = path_score(chains, row)


@inline
def _piece_size(steps: int, longest: int, num_tags: int, workers: int) -> int:
    """Return the most steps in a piece, or 0 if the general kernels would be quicker, by a rough count of cycles.

    Cutting fills the lanes and the threads, but adds the transfers' work.
    """
    share, step = -(-steps // (LANES * workers)), 100 + 60 * num_tags + 4 * num_tags**2
    size = min(_PIECE // num_tags, share) | 1  # an odd stride uses every cache set
    whole = max(longest, share) * step if longest * num_tags <= _WHOLE else inf
    in_pieces = (share + 4) * (step + 60 * num_tags + 3 * num_tags**3)
    general = 150_000 + max(200 * longest, 150 * steps // workers) * (1.3 if num_tags > LANES else 1)
    if num_tags > ALWAYS_QUICKER and general < min(whole, in_pieces):
        return 0
    return longest if whole <= in_pieces else size


@kernel
def smooth_kernel(chains: Chains, weights: Array, value: Array, marginals: Array, counts: Array, threads: int) -> bool:
    """Fill ``value``, and unless they are empty ``marginals`` and ``counts``, which all start as 0. Or return False."""
    spans, num_tags, steps, longest = kept_spans(chains), chains.emissions.shape[1], 0, 1
    for row in range(len(spans)):
        steps, longest = steps + spans[row, 1] - spans[row, 0], max(longest, spans[row, 1] - spans[row, 0])
    workers = count_workers(threads, steps * (10 + 4 * num_tags + num_tags**2 // 2))
    size = _piece_size(steps, longest, num_tags, workers)
    if size == 0:
        return False
    pieces = cut(spans, size)
    count, groups, width = len(pieces.facts), len(pieces.groups), (num_tags + 2) * num_tags
    workers, gold = max(1, min(workers, groups)), np.zeros(len(value) if len(chains.tags) else 0)
    if len(gold):
        _score_tags(workers, workers, (chains, gold, workers))
    for row in range(len(gold)):
        if not isfinite(gold[row]):
            return False

    room = make_room(workers, size, num_tags)
    links = np.ones((2, count, num_tags))  # the belief before each piece, and the future after it
    if size < longest:
        transfers = uncleared(value, (count, num_tags, num_tags))
        _transfer(groups, workers, (chains, pieces, room, transfers))
        _link(2, workers, (pieces, transfers, links))
    table_for = _EACH_GROUP if len(counts) <= 1 else _EACH_PIECE if size < longest else _EACH_ROW
    partial = np.zeros(((groups * len(counts), count - 1, 0)[table_for], width))
    results = Results(np.empty(count), marginals, counts if table_for == _EACH_ROW else partial, table_for)
    _smooth(groups, workers, (chains, pieces, room, links, weights, results))

    for piece in range(count - 1):
        value[pieces.facts[piece, ROW]] += results.values[piece]
    for row in range(len(value)):
        if not isfinite(value[row]):
            return False
        value[row] = max(value[row] - gold[row], 0.0) if len(gold) else value[row]
    for table in range(len(partial)):  # in a fixed order, whichever worker was quickest
        for place in range(width):
            counts[0 if table_for == _EACH_GROUP else pieces.facts[table, ROW], place] += partial[table, place]
    return True

"""Viterbi with back-pointers, for chains whose beliefs fit in one vector or, with up to four tags, in scalar registers.

It does the general kernels' arithmetic in the same order, so near ties fall the same way.
"""

from math import inf

import numpy as np

from gendisc_torch.chain.backends.numba_cpu.chains import Chains, is_kept, matrix_into, own_row
from gendisc_torch.checks import IGNORE
from gendisc_torch.kernels.log_vectors import poisoned
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.simd import (
    LANES,
    Vector,
    first_lane,
    full,
    largest,
    load,
    load_scores,
    maximum,
    store,
    store_scores,
    where,
)

MOST_TAGS = LANES

_LARGEST = 1e7
"""Below this, rounding cannot lift a shifted score to ``CEILING``, which therefore need not be applied."""

_STEPS = 240
"""Steps whose beliefs are kept until their back-pointers are found."""

Four = tuple[float, float, float, float]


@inline
def _read(scores: Array, nothing: float) -> Four:
    size = len(scores)
    return (
        scores[0],
        scores[1] if size > 1 else nothing,
        scores[2] if size > 2 else nothing,
        scores[3] if size > 3 else nothing,
    )


@inline
def _greater(left: float, right: float) -> float:
    return right if right > left else left


@inline
def _best(left: Four, right: Four, wide: bool) -> float:
    """Return the greatest sum. Unless ``wide``, only two places count."""
    low = _greater(left[0] + right[0], left[1] + right[1])
    return _greater(low, _greater(left[2] + right[2], left[3] + right[3])) if wide else low


@inline
def _point(beliefs: Array, time: int, onward: Four, wide: bool) -> Vector:
    """Return the first tag at which belief + onward peaks, for a vector of steps."""
    peak, tag = load(beliefs, (0, time)) + onward[0], full(beliefs, 0.0)
    for source in range(1, 4 if wide else 2):
        scores = load(beliefs, (source, time)) + onward[source]
        peak, tag = maximum(scores, peak), where(scores > peak, float(source), tag)
    return tag


@inline
def _decode_scalars(chains: Chains, row: int, nothing: float, paths: Array, beliefs: Array, wide: bool) -> bool:
    """Fill a row's path, which first holds the back-pointers out of each step. Past the last tag, scores are -inf."""
    first, stop, last = max(chains.offsets[row], 0), chains.offsets[row + 1], chains.emissions.shape[1] - 1
    moves = chains.transitions[matrix_into(chains, row, 0)].T
    into_0, into_1 = _read(moves[0], nothing), _read(moves[min(1, last)], nothing)
    into_2, into_3 = _read(moves[min(2, last)], nothing), _read(moves[last], nothing)
    belief = incoming = _read(chains.start[own_row(chains.start, row)], nothing)
    final, sound = -1, True
    for block in range(first, stop, _STEPS):
        size = min(_STEPS, stop - block)
        for time in range(size):
            step = max(block + time, 0)
            if not is_kept(chains, step):
                continue
            a, b, c, d = _read(chains.emissions[step], nothing)
            shift, final = _best(incoming, (a, b, c, d), wide), step
            sound &= (abs(shift) < _LARGEST) & ((a + b) + (c + d) < inf)
            belief = (
                (a - shift) + incoming[0],
                (b - shift) + incoming[1],
                (c - shift) + incoming[2],
                (d - shift) + incoming[3],
            )
            for tag in range(4 if wide else 2):
                beliefs[tag, time] = belief[tag]
            incoming = (
                _best(belief, into_0, wide),
                _best(belief, into_1, wide),
                _best(belief, into_2, wide),
                _best(belief, into_3, wide),
            )
        for time in range(0, size, LANES):  # two bits for each tag
            packed = _point(beliefs, time, into_0, wide) + _point(beliefs, time, into_1, wide) * 4.0
            if wide:
                packed = (
                    packed + _point(beliefs, time, into_2, wide) * 16.0 + _point(beliefs, time, into_3, wide) * 64.0
                )
            store(beliefs, (0, time), packed)
        for time in range(size):
            paths[np.uint64(block + time)] = np.int32(beliefs[0, time])
    end = _read(chains.end[own_row(chains.end, row)], nothing)
    closing, tag = _best(belief, end, wide), 0
    while tag < last and belief[tag] + end[tag] < closing:
        tag += 1
    for later in range(stop, first, -1):
        step = max(later - 1, 0)
        if is_kept(chains, step):
            paths[step] = tag = tag if step == final else paths[step] >> 2 * tag & 3
        else:
            paths[step] = IGNORE
    return final < 0 or (sound and closing > -inf)


@inline
def _decode_vector(chains: Chains, row: int, paths: Array, work: Array, pointers: Array) -> bool:
    """Fill a row's path. ``work`` holds the padded transitions, and then the belief."""
    first, stop, num_tags = max(chains.offsets[row], 0), chains.offsets[row + 1], chains.emissions.shape[1]
    for source in range(num_tags):
        store(work, (source, 0), load_scores(chains.transitions, (matrix_into(chains, row, 0), source, 0)))
    belief = incoming = load_scores(chains.start, (own_row(chains.start, row), 0))
    final, sound = -1, True
    for step in range(first, stop):
        if not is_kept(chains, step):
            continue
        emission = load_scores(chains.emissions, (step, 0))
        shift, final = largest(poisoned(incoming + emission)), step
        sound &= abs(shift) < _LARGEST
        belief = (emission - shift) + incoming
        store(work, (LANES, 0), belief)
        incoming, pointer, place = load(work, (0, 0)) + work[LANES, 0], full(work, 0.0), full(work, 0.0)
        for source in range(1, num_tags):
            scores, place = load(work, (source, 0)) + work[LANES, source], place + 1.0
            incoming, pointer = maximum(scores, incoming), where(scores > incoming, place, pointer)
        store_scores(pointers, (step - first, 0), pointer)
    closing = poisoned(belief + load_scores(chains.end, (own_row(chains.end, row), 0)))
    tag = first_lane(closing == largest(closing))
    if final >= 0 and not (sound and largest(closing) > -inf):
        return False
    for later in range(stop, first, -1):
        step = max(later - 1, 0)
        if is_kept(chains, step):
            paths[step] = tag = tag if step == final else np.int64(pointers[np.uint64(step - first), np.uint64(tag)])
        else:
            paths[step] = IGNORE
    return True


@parallel
def _decode_row(
    row: int, worker: int, chains: Chains, nothing: float, paths: Array, work: Array, pointers: Array, valid: Array
) -> None:
    if chains.emissions.shape[1] > 4:
        valid[row] = _decode_vector(chains, row, paths, work[worker], pointers[worker])
    elif chains.emissions.shape[1] > 2:  # each call is compiled for its own constant
        valid[row] = _decode_scalars(chains, row, nothing, paths, work[worker], True)
    else:
        valid[row] = _decode_scalars(chains, row, nothing, paths, work[worker], False)


@kernel
def decode_kernel(chains: Chains, nothing: float, paths: Array, threads: int) -> bool:
    """Fill ``paths``, or return False if a row is impossible or has odd scores. ``nothing`` is -inf in their type."""
    rows, num_tags, longest = len(chains.offsets) - 1, chains.emissions.shape[1], 0
    for row in range(rows if num_tags > 4 else 0):
        longest = max(longest, chains.offsets[row + 1] - chains.offsets[row])
    valid, workers = np.empty(rows, np.bool_), count_workers(min(threads, rows), (20 + 4 * num_tags) * len(paths))
    work = scratch(chains.emissions, (workers, LANES + 2, LANES) if num_tags > 4 else (workers, 4, _STEPS))
    pointers = np.empty((workers, longest, num_tags), chains.emissions.dtype)
    _decode_row(rows, workers, (chains, nothing, paths, work, pointers, valid))
    return bool(valid.all() and chains.transitions.sum() + chains.start.sum() + chains.end.sum() < inf)

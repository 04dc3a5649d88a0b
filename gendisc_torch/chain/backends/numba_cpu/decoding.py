"""Viterbi with back-pointers, for chains whose beliefs fit in one vector or, with up to four tags, in scalar registers.

It does the general kernels' arithmetic in the same order, so near ties fall the same way.

Beliefs soon forget where they began. So threads each take a piece of a long row, from a guess. The true beliefs are
then run through the piece's beginning. If they come to the same bits as the guess did, the rest stands; if not, it is
done again.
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
    nibbles,
    store,
    where,
)

MOST_TAGS = LANES

_LARGEST = 1e7
"""Below this, rounding cannot lift a shifted score to ``CEILING``, which therefore need not be applied."""

_STEPS = 240
"""Steps whose beliefs are kept until their back-pointers are found."""

_SHORTEST = 4096
"""Steps in a piece. A sixteenth of them is run twice."""

# A state's vectors: the message into the next step, the belief at the last, and 0 unless some score was odd.
_INCOMING, _BELIEF, _ODD = range(3)

Four = tuple[float, float, float, float]
Span = tuple[int, int]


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
def _sweep_scalars(
    chains: Chains, moves: Array, span: Span, state: Array, paths: Array, beliefs: Array, wide: bool
) -> None:
    """Past the last tag, scores are -inf."""
    last, nothing, sound = len(moves) - 1, state[_INCOMING, LANES - 1], True
    into_0, into_1 = _read(moves.T[0], nothing), _read(moves.T[min(1, last)], nothing)
    into_2, into_3 = _read(moves.T[min(2, last)], nothing), _read(moves.T[last], nothing)
    incoming, belief = _read(state[_INCOMING], nothing), _read(state[_BELIEF], nothing)
    for block in range(span[0], span[1], _STEPS):
        size = min(_STEPS, span[1] - block)
        for time in range(size):
            step = max(block + time, 0)
            if not is_kept(chains, step):
                continue
            a, b, c, d = _read(chains.emissions[step], nothing)
            shift = _best(incoming, (a, b, c, d), wide)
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
        for time in range(0, size, LANES):
            packed = _point(beliefs, time, into_0, wide) + _point(beliefs, time, into_1, wide) * 2.0**4
            if wide:
                packed = packed + _point(beliefs, time, into_2, wide) * 2.0**8
                packed = packed + _point(beliefs, time, into_3, wide) * 2.0**12
            store(beliefs, (0, time), packed)
        for time in range(size):
            paths[np.uint64(block + time)] = np.int32(beliefs[0, time])
    for tag in range(4 if wide else 2):
        state[_INCOMING, tag], state[_BELIEF, tag] = incoming[tag], belief[tag]
    state[_ODD, 0] += not sound


@inline
def _sweep_vector(chains: Chains, moves: Array, span: Span, state: Array, paths: Array, work: Array) -> None:
    """``work`` takes the padded transitions."""
    for source in range(len(moves)):
        store(work, (source, 0), load_scores(moves, (source, 0)))
    incoming, sound = load(state, (_INCOMING, 0)), True
    for step in range(max(span[0], 0), span[1]):
        if not is_kept(chains, step):
            continue
        emission = load_scores(chains.emissions, (step, 0))
        shift = largest(poisoned(incoming + emission))
        sound &= abs(shift) < _LARGEST
        store(state, (_BELIEF, 0), (emission - shift) + incoming)
        incoming, pointer, place = load(work, (0, 0)) + state[_BELIEF, 0], full(work, 0.0), full(work, 0.0)
        for source in range(1, len(moves)):
            scores, place = load(work, (source, 0)) + state[_BELIEF, source], place + 1.0
            incoming, pointer = maximum(scores, incoming), where(scores > incoming, place, pointer)
        paths[step] = nibbles(pointer)
    store(state, (_INCOMING, 0), incoming)
    state[_ODD, 0] += not sound


@inline
def _sweep(chains: Chains, row: int, span: Span, state: Array, paths: Array, work: Array) -> None:
    """Take ``state`` through some steps, leaving in ``paths`` the back-pointers out of each: four bits for each tag."""
    moves = chains.transitions[matrix_into(chains, row, 0)]
    if len(moves) > 4:
        _sweep_vector(chains, moves, span, state, paths, work)
    elif len(moves) > 2:  # each call is compiled for its own constant
        _sweep_scalars(chains, moves, span, state, paths, work, True)
    else:
        _sweep_scalars(chains, moves, span, state, paths, work, False)


@inline
def _span(chains: Chains, row: int, part: int, parts: int) -> Span:
    """Return a part of a row. Unless it is the only one, they are by turns the beginning of a piece and its rest."""
    first, stop = chains.offsets[row], chains.offsets[row + 1]
    if parts == 1:
        return first, stop
    piece, length = part // 2, stop - first
    first, stop = first + piece * length // (parts // 2), first + (piece + 1) * length // (parts // 2)
    middle = first + (stop - first) // 16
    return (middle, stop) if part % 2 else (first, middle)


@inline
def _begin(chains: Chains, row: int, state: Array, guess: bool) -> None:
    start = load_scores(chains.start, (own_row(chains.start, row), 0))
    store(state, (_INCOMING, 0), start)
    store(state, (_BELIEF, 0), start)
    store(state, (_ODD, 0), 0.0)
    for tag in range(chains.start.shape[1] * guess):
        state[_INCOMING, tag] = 0


@inline
def _copy(target: Array, state: Array) -> None:
    for vector in range(3):
        store(target, (vector, 0), load(state, (vector, 0)))


@inline
def _agree(state: Array, other: Array) -> bool:
    same = True
    for vector in range(3):
        for lane in range(LANES):
            same &= state[vector, lane] == other[vector, lane]
    return same


@parallel
def _guess_piece(task: int, worker: int, chains: Chains, guesses: Array, paths: Array, work: Array) -> None:
    """Keep the state after each of the piece's two parts."""
    row, piece = divmod(task, guesses.shape[1] // 2)
    state = guesses[row, 2 * piece + 1]
    _begin(chains, row, state, piece > 0)
    for part in range(2 * piece, 2 * piece + 2):
        _sweep(chains, row, _span(chains, row, part, guesses.shape[1]), state, paths, work[worker])
        _copy(guesses[row, part], state)


@inline
def _decode_row(chains: Chains, row: int, guesses: Array, paths: Array, work: Array, state: Array) -> bool:
    first, stop, parts = chains.offsets[row], chains.offsets[row + 1], max(guesses.shape[1], 1)
    _begin(chains, row, state, False)
    for part in range(parts):
        if part % 2 and _agree(state, guesses[row, part - 1]):
            _copy(state, guesses[row, part])
        else:
            _sweep(chains, row, _span(chains, row, part, parts), state, paths, work)

    closing = poisoned(load(state, (_BELIEF, 0)) + load_scores(chains.end, (own_row(chains.end, row), 0)))
    tag, begun = first_lane(closing == largest(closing)), False
    for later in range(stop, first, -1):
        step = max(later - 1, 0)
        if is_kept(chains, step):
            paths[step] = tag = paths[step] >> 4 * tag & 15 if begun else tag
            begun = True
        else:
            paths[step] = IGNORE
    return bool(not begun or (state[_ODD, 0] == 0 and largest(closing) > -inf))


@parallel
def _decode_rows(
    task: int, worker: int, chains: Chains, guesses: Array, paths: Array, work: Array, states: Array, valid: Array
) -> None:
    sound = True
    for row in range(task * len(guesses) // len(valid), (task + 1) * len(guesses) // len(valid)):
        sound &= _decode_row(chains, row, guesses, paths, work[worker], states[worker])
    valid[task] = sound


@kernel
def decode_kernel(chains: Chains, paths: Array, threads: int) -> bool:
    """Fill ``paths``, or return False if a row is impossible or has odd scores."""
    rows, num_tags = len(chains.offsets) - 1, chains.emissions.shape[1]
    workers = count_workers(threads, (20 + 4 * num_tags) * len(paths))
    pieces = min(workers // rows, len(paths) // (rows * _SHORTEST))
    guesses = scratch(chains.emissions, (rows, 2 * pieces if pieces > 1 else 0, 4, LANES))
    work = scratch(chains.emissions, (workers, LANES + 2, LANES) if num_tags > 4 else (workers, 4, _STEPS))
    if pieces > 1:
        _guess_piece(rows * pieces, workers, (chains, guesses, paths, work))
    states, valid = scratch(chains.emissions, (workers, 4, LANES)), np.empty(min(rows, 8 * workers), np.bool_)
    _decode_rows(len(valid), min(workers, rows), (chains, guesses, paths, work, states, valid))
    return bool(valid.all() and chains.transitions.sum() + chains.start.sum() + chains.end.sum() < inf)

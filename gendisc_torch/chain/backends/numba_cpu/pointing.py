"""The max-product recursion with back-pointers, in one vector or, with up to four tags, in scalar registers.

It does the general kernels' arithmetic in the same order, so near ties fall the same way.
"""

from math import inf

import numpy as np

from gendisc_torch.chain.backends.numba_cpu.chains import Chains, is_kept, matrix_into
from gendisc_torch.kernels.log_vectors import poisoned
from gendisc_torch.kernels.numba_jit import Array, inline
from gendisc_torch.kernels.simd import LANES, Vector, full, largest, load, load_scores, maximum, nibbles, store, where

_LARGEST = 1e7
"""Below this, rounding cannot lift a shifted score to ``CEILING``, which therefore need not be applied."""

STEPS = 240
"""Steps whose beliefs are kept until their back-pointers are found."""

# A state's vectors: the message into the next step, the belief at the last, and 0 unless some score was odd.
INCOMING, BELIEF, ODD = range(3)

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
    last, nothing, sound = len(moves) - 1, state[INCOMING, LANES - 1], True
    into_0, into_1 = _read(moves.T[0], nothing), _read(moves.T[min(1, last)], nothing)
    into_2, into_3 = _read(moves.T[min(2, last)], nothing), _read(moves.T[last], nothing)
    incoming, belief = _read(state[INCOMING], nothing), _read(state[BELIEF], nothing)
    for block in range(span[0], span[1], STEPS):
        size = min(STEPS, span[1] - block)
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
        state[INCOMING, tag], state[BELIEF, tag] = incoming[tag], belief[tag]
    state[ODD, 0] += not sound


@inline
def _sweep_vector(chains: Chains, moves: Array, span: Span, state: Array, paths: Array, work: Array) -> None:
    """``work`` takes the padded transitions."""
    for source in range(len(moves)):
        store(work, (source, 0), load_scores(moves, (source, 0)))
    incoming, sound = load(state, (INCOMING, 0)), True
    for step in range(max(span[0], 0), span[1]):
        if not is_kept(chains, step):
            continue
        emission = load_scores(chains.emissions, (step, 0))
        shift = largest(poisoned(incoming + emission))
        sound &= abs(shift) < _LARGEST
        store(state, (BELIEF, 0), (emission - shift) + incoming)
        incoming, pointer, place = load(work, (0, 0)) + state[BELIEF, 0], full(work, 0.0), full(work, 0.0)
        for source in range(1, len(moves)):
            scores, place = load(work, (source, 0)) + state[BELIEF, source], place + 1.0
            incoming, pointer = maximum(scores, incoming), where(scores > incoming, place, pointer)
        paths[step] = nibbles(pointer)
    store(state, (INCOMING, 0), incoming)
    state[ODD, 0] += not sound


@inline
def sweep(chains: Chains, row: int, span: Span, state: Array, paths: Array, work: Array) -> None:
    """Take ``state`` through some steps, leaving in ``paths`` the back-pointers out of each: four bits for each tag."""
    moves = chains.transitions[matrix_into(chains, row, 0)]
    if len(moves) > 4:
        _sweep_vector(chains, moves, span, state, paths, work)
    elif len(moves) > 2:  # each call is compiled for its own constant
        _sweep_scalars(chains, moves, span, state, paths, work, True)
    else:
        _sweep_scalars(chains, moves, span, state, paths, work, False)

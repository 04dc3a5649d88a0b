"""Viterbi for chains whose beliefs fit in one vector.

Beliefs soon forget where they began. So threads each take a piece of a long row, from a guess. The true beliefs are
then run through the piece's beginning. If they come to the same bits as the guess did, the rest stands; if not, it is
done again.
"""

from math import inf

import numpy as np

from gendisc_torch.chain.backends.numba_cpu.chains import Chains, is_kept, own_row
from gendisc_torch.chain.backends.numba_cpu.pointing import BELIEF, INCOMING, ODD, STEPS, Span, sweep
from gendisc_torch.checks import IGNORE
from gendisc_torch.kernels.log_vectors import poisoned
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.simd import LANES, first_lane, largest, load, load_scores, store

MOST_TAGS = LANES

_SHORTEST = 4096
"""Steps in a piece. A sixteenth of them is run twice."""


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
    store(state, (INCOMING, 0), start)
    store(state, (BELIEF, 0), start)
    store(state, (ODD, 0), 0.0)
    for tag in range(chains.start.shape[1] * guess):
        state[INCOMING, tag] = 0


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
        sweep(chains, row, _span(chains, row, part, guesses.shape[1]), state, paths, work[worker])
        _copy(guesses[row, part], state)


@inline
def _decode_row(chains: Chains, row: int, guesses: Array, paths: Array, work: Array, state: Array) -> bool:
    first, stop, parts = chains.offsets[row], chains.offsets[row + 1], max(guesses.shape[1], 1)
    _begin(chains, row, state, False)
    for part in range(parts):
        if part % 2 and _agree(state, guesses[row, part - 1]):
            _copy(state, guesses[row, part])
        else:
            sweep(chains, row, _span(chains, row, part, parts), state, paths, work)

    closing = poisoned(load(state, (BELIEF, 0)) + load_scores(chains.end, (own_row(chains.end, row), 0)))
    tag, begun = first_lane(closing == largest(closing)), False
    for later in range(stop, first, -1):
        step = max(later - 1, 0)
        if is_kept(chains, step):
            paths[step] = tag = paths[step] >> 4 * tag & 15 if begun else tag
            begun = True
        else:
            paths[step] = IGNORE
    return bool(not begun or (state[ODD, 0] == 0 and largest(closing) > -inf))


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
    work = scratch(chains.emissions, (workers, LANES + 2, LANES) if num_tags > 4 else (workers, 4, STEPS))
    if pieces > 1:
        _guess_piece(rows * pieces, workers, (chains, guesses, paths, work))
    states, valid = scratch(chains.emissions, (workers, 4, LANES)), np.empty(min(rows, 8 * workers), np.bool_)
    _decode_rows(len(valid), min(workers, rows), (chains, guesses, paths, work, states, valid))
    return bool(valid.all() and chains.transitions.sum() + chains.start.sum() + chains.end.sum() < inf)

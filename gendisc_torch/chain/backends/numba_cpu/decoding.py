"""Viterbi for chains of at most four tags, with the beliefs in scalar registers.

It does the general kernels' arithmetic in the same order, so near ties fall the same way.
"""

from math import inf

import numpy as np

from gendisc_torch.chain.backends.numba_cpu.chains import Chains, is_kept, matrix_into, own_row
from gendisc_torch.checks import IGNORE
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel

MOST_TAGS = 4

_LARGEST = 1e7
"""Below this, rounding cannot lift a shifted score to ``CEILING``, which therefore need not be applied."""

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
def _best(left: Four, right: Four) -> tuple[float, int]:
    """Return the greatest sum, and the first place that has it."""
    a, b, c, d = left[0] + right[0], left[1] + right[1], left[2] + right[2], left[3] + right[3]
    low, high = _greater(a, b), _greater(c, d)
    first, second = int(b > a), 2 + int(d > c)
    return _greater(low, high), first + (second - first) * int(high > low)


@parallel
def _decode_row(row: int, _: int, chains: Chains, nothing: float, paths: Array, valid: Array) -> None:
    """Fill a row's path, which first holds the back-pointers out of each step. Past the last tag, scores are -inf."""
    first, stop, last = chains.offsets[row], chains.offsets[row + 1], chains.emissions.shape[1] - 1
    moves = chains.transitions[matrix_into(chains, row, 0)].T
    into_0, into_1 = _read(moves[0], nothing), _read(moves[min(1, last)], nothing)
    into_2, into_3 = _read(moves[min(2, last)], nothing), _read(moves[last], nothing)
    belief = incoming = _read(chains.start[own_row(chains.start, row)], nothing)
    final, sound = -1, True
    for step in range(max(first, 0), stop):
        if not is_kept(chains, step):
            paths[step] = IGNORE
            continue
        a, b, c, d = _read(chains.emissions[step], nothing)
        shift, final = _best(incoming, (a, b, c, d))[0], step
        sound &= (abs(shift) < _LARGEST) & ((a + b) + (c + d) < inf)
        belief = (
            (a - shift) + incoming[0],
            (b - shift) + incoming[1],
            (c - shift) + incoming[2],
            (d - shift) + incoming[3],
        )
        (a, i), (b, j), (c, k), (d, m) = (
            _best(belief, into_0),
            _best(belief, into_1),
            _best(belief, into_2),
            _best(belief, into_3),
        )
        incoming, paths[step] = (a, b, c, d), i | j << 2 | k << 4 | m << 6
    closing, tag = _best(belief, _read(chains.end[own_row(chains.end, row)], nothing))
    valid[row] = final < 0 or (sound and closing > -inf)
    for step in range(final, first - 1, -1):
        if paths[step] != IGNORE:
            paths[step] = tag = tag if step == final else paths[step] >> 2 * tag & 3


@kernel
def decode_kernel(chains: Chains, nothing: float, paths: Array, threads: int) -> bool:
    """Fill ``paths``, or return False if a row is impossible or has odd scores. ``nothing`` is -inf in their type."""
    valid = np.empty(len(chains.offsets) - 1, np.bool_)
    _decode_row(len(valid), count_workers(threads, 30 * len(paths)), (chains, nothing, paths, valid))
    return bool(valid.all() and chains.transitions.sum() + chains.start.sum() + chains.end.sum() < inf)

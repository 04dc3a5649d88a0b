"""A batch as the kernels see it, and the pieces that they share."""

from math import inf, nan
from typing import NamedTuple

from gendisc_torch.chain.backends.interface import BY_OFFSET
from gendisc_torch.checks import IGNORE
from gendisc_torch.kernels.elementary import exp
from gendisc_torch.kernels.log_vectors import finite, poisoned, times
from gendisc_torch.kernels.numba_jit import Array, inline
from gendisc_torch.kernels.simd import LANES, full, load, load_scores, maximum, store, transpose


class Chains(NamedTuple):
    emissions: Array  # (steps, tags)
    transitions: Array  # (matrices, tags, tags)
    start: Array  # (batch or 1, tags)
    end: Array  # likewise
    mask: Array  # (steps,), or empty
    tags: Array  # (steps,), or empty
    offsets: Array  # (batch + 1,)
    matrices_per_row: int
    per_step: bool
    floor: float  # see underflow_floor


class Lattice(NamedTuple):
    """``Messages`` as arrays, with one axis of steps."""

    value: Array
    messages: Array  # (directions, steps, tags)
    shift: Array
    previous: Array
    last: Array


class Tangent(NamedTuple):
    """``Direction`` and ``Slopes`` as arrays. A kernel that is given None instead is compiled without them."""

    emissions: Array
    transitions: Array  # empty if they do not change
    transposed: Array
    start: Array
    end: Array
    value: Array
    messages: Array
    shift: Array


@inline
def padded_width(chains: Chains) -> int:
    """Return the number of tags, rounded up to whole vectors."""
    return -(-chains.emissions.shape[1] // LANES) * LANES


@inline
def is_kept(chains: Chains, step: int) -> bool:
    masked = len(chains.mask) > 0 and not chains.mask[step]
    return not (masked or (len(chains.tags) > 0 and chains.tags[step] == IGNORE))


@inline
def matrix_into(chains: Chains, row: int, time: int) -> int:
    """Return the index of the transitions that lead into a step."""
    first = chains.offsets[row] if chains.matrices_per_row == BY_OFFSET else row * chains.matrices_per_row
    return first + (time - 1 if chains.per_step else 0)


@inline
def own_row(scores: Array, row: int) -> int:
    """Return where a row finds its start or end scores."""
    return row if len(scores) > 1 else 0


@inline
def path_score(chains: Chains, row: int) -> float:
    """Return the score of a row's tags, or NaN if one is out of range."""
    score, before = 0.0, -1
    for step in range(max(chains.offsets[row], 0), chains.offsets[row + 1]):
        if not is_kept(chains, step):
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
def turn(target: Array, matrix: Array, block: int) -> None:
    """Fill one vector's width of columns of a matrix's transpose, which is padded with -inf to whole vectors."""
    for first in range(0, len(matrix), LANES):
        for lane in range(LANES):
            row = load_scores(matrix, (block + lane, first)) if block + lane < len(matrix) else full(matrix, -inf)
            store(target, (first + lane, block), row)
        transpose(target, (first, block))


@inline
def fill_slope_panel(slopes: Array, panel: Array, along: Array, block: int) -> None:
    """Fill the derivative of a sum-product panel, given the change to its transitions."""
    for source in range(len(along)):
        store(slopes, (source, 0), times(load(panel, (source, 0)), load_scores(along, (source, block))))


@inline
def fill_panel(panel: Array, transitions: Array, block: int, best: bool) -> None:
    """Copy one vector's width of columns into a contiguous ``(tags + 1, LANES)`` panel.

    For sum-product it holds exp(transition - peak), and each column's peak in its last row.
    """
    num_tags = len(transitions)
    peak = full(panel, -inf)
    for source in range(num_tags):
        peak = maximum(peak, poisoned(load_scores(transitions, (source, block))))
    for source in range(num_tags):
        scores = poisoned(load_scores(transitions, (source, block)))
        store(panel, (source, 0), scores if best else exp(scores - finite(peak)))
    store(panel, (num_tags, 0), peak)

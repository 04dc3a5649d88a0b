"""A batch as the kernels see it, and the pieces that they share."""

from math import inf
from typing import NamedTuple

from llvmlite import binding
from numba import config

from gendisc_torch.checks import IGNORE
from gendisc_torch.kernels.elementary import exp
from gendisc_torch.kernels.numba_jit import Array, inline
from gendisc_torch.kernels.simd import (
    LANES,
    Vector,
    full,
    load,
    load_scores,
    maximum,
    minimum,
    store,
    where,
)

GROUP = 4
"""Rows in one matrix product, which share its loads."""

_WIDE_REGISTERS = "+avx512f" in (config.CPU_FEATURES or binding.get_host_cpu_features().flatten())

Group = tuple[Vector, Vector, Vector, Vector]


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
    return row * chains.matrices_per_row + (time - 1 if chains.per_step else 0)


@inline
def own_row(scores: Array, row: int) -> int:
    """Return where a row finds its start or end scores."""
    return row if len(scores) > 1 else 0


@inline
def poisoned(scores: Vector) -> Vector:
    """Replace NaN by +inf, which a maximum cannot drop."""
    return minimum(scores, inf)


@inline
def finite(scores: Vector) -> Vector:
    """Replace -inf by 0, so that the result can be subtracted."""
    return where(scores > -inf, scores, 0.0)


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


@inline
def _add_outer(sums: Group, left: Array, first: int, right: Array, column: int, k: int) -> Group:
    (a, b, c, d), vector = sums, load(right, (k, column))
    return (
        a + vector * left[first, k],
        b + vector * left[first + 1, k],
        c + vector * left[first + 2, k],
        d + vector * left[first + 3, k],
    )


@inline
def sum_product(left: Array, first: int, right: Array, column: int, depth: int) -> Group:
    """Return ``left[first:first + GROUP, :depth] @ right[:depth, column:column + LANES]``.

    It takes eight registers of sums to keep the multipliers busy. Where a vector is one register, even and odd
    terms are therefore summed apart.
    """
    zero = full(right, 0.0)
    even = odd = (zero, zero, zero, zero)
    pairs = depth // 2 if _WIDE_REGISTERS else 0
    for pair in range(pairs):
        even = _add_outer(even, left, first, right, column, 2 * pair)
        odd = _add_outer(odd, left, first, right, column, 2 * pair + 1)
    for k in range(max(2 * pairs, 0), depth):
        even = _add_outer(even, left, first, right, column, k)
    return even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3]


@inline
def max_product(left: Array, right: Array, depth: int) -> Group:
    """Return the max-plus product of ``GROUP`` rows with a panel, a vector for each row."""
    a = b = c = d = full(right, -inf)
    for k in range(depth):
        vector = load(right, (k, 0))
        a, b = maximum(vector + left[0, k], a), maximum(vector + left[1, k], b)
        c, d = maximum(vector + left[2, k], c), maximum(vector + left[3, k], d)
    return a, b, c, d

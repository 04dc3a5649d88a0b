"""The innermost loops of small matrix products, for Numba kernels."""

from math import inf

from llvmlite import binding
from numba import config

from gendisc_torch.kernels.numba_jit import Array, inline
from gendisc_torch.kernels.simd import Vector, full, load, maximum

GROUP = 4
"""Rows in one matrix product, which share its loads."""

_WIDE_REGISTERS = "+avx512f" in (config.CPU_FEATURES or binding.get_host_cpu_features().flatten())

Group = tuple[Vector, Vector, Vector, Vector]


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


@inline
def row_product(left: Array, right: Array, depth: int, best: bool) -> Vector:
    """Return one row's product with a panel, max-plus if ``best``. Four partial results run side by side."""
    a = b = c = d = full(right, -inf if best else 0.0)
    whole = depth & -4
    if best:
        for k in range(0, whole, 4):
            a, b = maximum(load(right, (k, 0)) + left[k], a), maximum(load(right, (k + 1, 0)) + left[k + 1], b)
            c, d = maximum(load(right, (k + 2, 0)) + left[k + 2], c), maximum(load(right, (k + 3, 0)) + left[k + 3], d)
        for k in range(max(whole, 0), depth):
            a = maximum(load(right, (k, 0)) + left[k], a)
        return maximum(maximum(a, b), maximum(c, d))
    for k in range(0, whole, 4):
        a, b = a + load(right, (k, 0)) * left[k], b + load(right, (k + 1, 0)) * left[k + 1]
        c, d = c + load(right, (k + 2, 0)) * left[k + 2], d + load(right, (k + 3, 0)) * left[k + 3]
    for k in range(max(whole, 0), depth):
        a = a + load(right, (k, 0)) * left[k]
    return (a + b) + (c + d)

"""Scores of -inf, NaN and zero mass in Numba's vectors."""

from math import inf

from gendisc_torch.kernels.numba_jit import inline
from gendisc_torch.kernels.simd import Vector, minimum, where


@inline
def poisoned(scores: Vector) -> Vector:
    """Replace NaN by +inf, which a maximum cannot drop."""
    return minimum(scores, inf)


@inline
def finite(scores: Vector) -> Vector:
    """Replace -inf by 0, so that the result can be subtracted."""
    return where(scores == -inf, 0.0, scores)


@inline
def times(mass: Vector, values: Vector) -> Vector:
    """Multiply, so that where there is no mass the value counts for nothing, even if it is not finite."""
    return where(mass == 0.0, 0.0, mass * values)

"""Scores of -inf, NaN and zero mass in Triton's blocks."""

import triton
import triton.language as tl

from gendisc_torch.kernels.triton_jit import Block

INF = tl.constexpr(float("inf"))


@triton.jit
def finite(scores: Block) -> Block:
    """Replace -inf by 0, so that the result can be subtracted."""
    return tl.where(scores == -INF, 0.0, scores)


@triton.jit
def poisoned(scores: Block) -> Block:
    """Replace NaN by +inf, which a maximum cannot drop."""
    return tl.where(scores == scores, scores, INF)


@triton.jit
def times(mass: Block, values: Block) -> Block:
    """Multiply, so that where there is no mass the value counts for nothing, even if it is not finite."""
    return tl.where(mass == 0, 0.0, mass * values)


@triton.jit
def nan_unless(condition: Block, values: Block) -> Block:
    return tl.where(condition, values, float("nan"))

"""The exponential and the logarithm of a vector, to within three units in the last place.

LLVM would call the C library once for each lane. Both functions here split off a power of two and sum
a Taylor series, whose length follows from the precision.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gendisc_torch.kernels.simd import LANES, lanewise, repeat

# log(2) in two parts. The first has so few bits that its product with an exponent is exact.
LOG_2_HIGH, LOG_2_LOW = 355 / 512, -2.1219444005469058e-4


class _Arithmetic:
    """Emits LLVM instructions on vectors of one float type."""

    def __init__(self, builder: Any, vector: Any) -> None:
        self.builder = builder
        self.double = vector.element == ir.DoubleType()
        self.format = np.finfo(np.float64 if self.double else np.float32)
        self.floats, self.integers = vector, ir.VectorType(ir.IntType(self.format.bits), LANES)

    def real(self, value: float) -> Any:
        return repeat(self.builder, self.floats.element(value))

    def whole(self, value: int) -> Any:
        return repeat(self.builder, self.integers.element(value))

    def bits(self, value: Any) -> Any:
        return self.builder.bitcast(value, self.integers)

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        return self.builder.fadd(self.builder.fmul(left, right, flags=["contract"]), addend, flags=["contract"])

    def polynomial(self, x: Any, coefficients: Sequence[float]) -> Any:
        result = self.real(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.multiply_add(result, x, self.real(coefficient))
        return result


def _emit_exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2^n exp(r), where n is the nearest integer to x / log(2) and r is what remains."""
    do = _Arithmetic(builder, x.type)
    # Adding this rounds to an integer, and leaves that integer, biased as an exponent, in the lowest bits.
    rounder = do.real(1.5 * 2**do.format.nmant + do.format.maxexp - 1)
    biased = do.multiply_add(x, do.real(1 / math.log(2)), rounder)
    n = builder.fsub(biased, rounder)
    remainder = do.multiply_add(n, do.real(-LOG_2_LOW), do.multiply_add(n, do.real(-LOG_2_HIGH), x))
    series = do.polynomial(remainder, [1 / math.factorial(k) for k in range(14 if do.double else 8)])
    power = builder.bitcast(builder.shl(do.bits(biased), do.whole(do.format.nmant)), x.type)
    underflows = builder.fcmp_ordered("<", x, do.real(math.ceil(math.log(do.format.tiny))))
    return builder.select(underflows, do.real(0), builder.fmul(series, power))


def _emit_log(builder: Any, x: Any) -> Any:
    """log(x) = n log(2) + 2 atanh((m - 1) / (m + 1)), where x = 2^n m and m is within a factor sqrt(2) of 1."""
    do = _Arithmetic(builder, x.type)
    mantissa_bits = do.whole(do.format.nmant)
    exponent = builder.ashr(builder.sub(do.bits(x), do.bits(do.real(math.sqrt(0.5)))), mantissa_bits)
    m = builder.bitcast(builder.sub(do.bits(x), builder.shl(exponent, mantissa_bits)), x.type)
    ratio = builder.fdiv(builder.fsub(m, do.real(1)), builder.fadd(m, do.real(1)))
    series = do.polynomial(builder.fmul(ratio, ratio), [2 / (2 * k + 1) for k in range(11 if do.double else 5)])
    n = builder.sitofp(builder.trunc(exponent, ir.VectorType(ir.IntType(32), LANES)) if do.double else exponent, x.type)
    return do.multiply_add(series, ratio, builder.fmul(n, do.real(math.log(2))))


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """Return exp of lanes that do not overflow. Results below the normal range are 0."""
    return lanewise(_emit_exp, vector)


@intrinsic
def log(_: Any, vector: Any) -> Any:
    """Return log of positive normal lanes. Any other lane gives some finite number."""
    return lanewise(_emit_log, vector)

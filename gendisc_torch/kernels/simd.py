"""A vector of 16 numbers as a Numba type.

Numba vectorises only long loops, and a chain's are a few tags long. With this type a kernel says what
runs side by side, and LLVM maps it to AVX-512, AVX2 or NEON. Arithmetic and comparisons work lane by
lane, in the type of the first vector operand; a scalar operand is repeated across the lanes.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

Vector = Any
"""How a kernel annotates a vector. The type itself exists only in compiled code."""


class VectorType(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), LANES))


def repeat(builder: Any, scalar: Any) -> Any:
    lane = ir.IntType(32)
    single = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, lane(0))
    return builder.shuffle_vector(single, single, ir.VectorType(lane, LANES)(None))


def _convert(context: Any, builder: Any, value: Any, source: Any, element: Any) -> Any:
    """Return a scalar or a vector as a vector of ``element``."""
    if not isinstance(source, VectorType):
        return repeat(builder, context.cast(builder, value, source, element))
    if source.element in (element, types.boolean):
        return value
    resize = builder.fpext if element.bitwidth > source.element.bitwidth else builder.fptrunc
    return resize(value, context.get_value_type(VectorType(element)))


def _call(builder: Any, name: str, result: Any, *arguments: Any, flags: tuple[str, ...] = ()) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, fastmath=flags)


def _suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}"


def lanewise(emit: Callable[..., Any], *operands: Any, result: Any = None) -> Any:
    """Type and generate an intrinsic whose operands are first made vectors of one type."""
    element = next(o.element for o in operands if isinstance(o, VectorType) and o.element != types.boolean)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return emit(
            builder, *(_convert(context, builder, *pair, element) for pair in zip(values, operands, strict=True))
        )

    return (result or VectorType(element))(*operands), generate


def _define(operation: Callable[..., Any], emit: Callable[..., Any], result: Any = None) -> None:
    apply = intrinsic(lambda _, left, right: lanewise(emit, left, right, result=result))

    @overload(operation, jit_options={"forceinline": True})
    def _(left: Any, right: Any) -> Any:
        def implement(left: Any, right: Any) -> Any:
            return apply(left, right)

        implement.__qualname__ = f"vector_{operation.__name__}"  # cached kernels must not share a symbol for two things
        return implement if isinstance(left, VectorType) or isinstance(right, VectorType) else None


# Fusing a multiply and an add is the only liberty taken: the other fast-math flags break -inf or exactness.
_define(operator.add, lambda builder, left, right: builder.fadd(left, right, flags=["contract"]))
_define(operator.sub, lambda builder, left, right: builder.fsub(left, right, flags=["contract"]))
_define(operator.mul, lambda builder, left, right: builder.fmul(left, right, flags=["contract"]))
_define(operator.truediv, lambda builder, left, right: builder.fdiv(left, right))
_define(operator.eq, lambda builder, left, right: builder.fcmp_ordered("==", left, right), VectorType(types.boolean))
_define(operator.gt, lambda builder, left, right: builder.fcmp_ordered(">", left, right), VectorType(types.boolean))


@intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """Return ``value`` in every lane, in the dtype of the array ``like``, or of a type such as ``numpy.float64``."""
    return VectorType(like.dtype)(like, value), lambda c, b, _, values: _convert(c, b, values[1], value, like.dtype)


@intrinsic
def where(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    return lanewise(lambda builder, *values: builder.select(*values), condition, if_true, if_false)


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """Return the greater lanes, and ``right`` where either is NaN."""
    return lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b), left, right)


@intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    """Return the lesser lanes, and ``right`` where either is NaN."""
    return lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b), left, right)


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    """Return the greatest lane of a vector that holds no NaN."""

    def emit(builder: Any, value: Any) -> Any:
        return _call(
            builder, f"llvm.vector.reduce.fmax.{_suffix(value.type)}", value.type.element, value, flags=("nnan",)
        )

    return lanewise(emit, vector, result=vector.element)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(builder: Any, value: Any) -> Any:
        name, element = f"llvm.vector.reduce.fadd.{_suffix(value.type)}", value.type.element
        return _call(builder, name, element, element(-0.0), value, flags=("reassoc",))

    return lanewise(emit, vector, result=vector.element)


@intrinsic
def first_lane(_: Any, condition: Any) -> Any:
    """Return the index of the first true lane, or ``LANES`` if there is none."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        zeros = builder.cttz(builder.bitcast(values[0], ir.IntType(LANES)), cgutils.false_bit)
        return builder.zext(zeros, ir.IntType(64))

    return types.int64(condition), generate


@intrinsic
def nibbles(_: Any, vector: Any) -> Any:
    """Return whole numbers from 0 to 15 as one integer, with the first lane in its lowest four bits."""

    def emit(builder: Any, value: Any) -> Any:
        def integers(bits: int, count: int) -> Any:
            return ir.VectorType(ir.IntType(bits), count)

        octets = builder.trunc(builder.fptosi(value, integers(32, LANES)), integers(8, LANES))
        pairs = builder.bitcast(octets, integers(16, LANES // 2))
        joined = builder.or_(pairs, builder.lshr(pairs, pairs.type([4] * (LANES // 2))))
        return builder.bitcast(builder.trunc(joined, integers(8, LANES // 2)), ir.IntType(64))

    return lanewise(emit, vector, result=types.int64)


def _locate(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any, Any]:
    """Return the vector type and address of ``array[index]``, and which lanes precede the end of its last axis."""
    kind, index_kinds = signature.args[:2]
    array = context.make_array(kind)(context, builder, values[0])
    parts = zip(cgutils.unpack_tuple(builder, values[1]), index_kinds, strict=True)
    index = [context.cast(builder, part, part_kind, types.intp) for part, part_kind in parts]
    vector = context.get_value_type(VectorType(kind.dtype))
    address = builder.bitcast(cgutils.get_item_pointer(context, builder, kind, array, index), vector.as_pointer())
    room = builder.trunc(builder.sub(cgutils.unpack_tuple(builder, array.shape)[-1], index[-1]), ir.IntType(32))
    lanes = ir.VectorType(room.type, LANES)(list(range(LANES)))
    return vector, address, builder.icmp_signed("<", lanes, repeat(builder, room))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Read a vector at ``index``, from an array whose last axis is padded to whole vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_locate(context, builder, signature, values)[1], align=1)

    return VectorType(array.dtype)(array, index), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector at ``index``, to an array whose last axis is padded to whole vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        value = _convert(context, builder, values[2], vector, array.dtype)
        builder.store(value, _locate(context, builder, signature, values)[1], align=1)

    return types.none(array, index, vector), generate


@intrinsic
def load_scores(_: Any, array: Any, index: Any) -> Any:
    """Read a vector at ``index``, with -inf in the lanes past the end of the last axis."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, address, inside = _locate(context, builder, signature, values)
        name, fill = f"llvm.masked.load.{_suffix(vector)}.p0", repeat(builder, vector.element(-math.inf))
        return _call(builder, name, vector, address, ir.IntType(32)(1), inside, fill)

    return VectorType(array.dtype)(array, index), generate


@intrinsic
def store_scores(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector at ``index``, leaving out the lanes past the end of the last axis."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind, address, inside = _locate(context, builder, signature, values)
        value = _convert(context, builder, values[2], vector, array.dtype)
        _call(
            builder, f"llvm.masked.store.{_suffix(kind)}.p0", ir.VoidType(), value, address, ir.IntType(32)(1), inside
        )

    return types.none(array, index, vector), generate


@intrinsic
def transpose(_: Any, matrix: Any, index: Any) -> Any:
    """Transpose the square of ``LANES`` vectors whose first is at ``index``, in a contiguous matrix."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind, first, _ = _locate(context, builder, signature, values)
        width = builder.extract_value(context.make_array(matrix)(context, builder, values[0]).shape, 1)
        corner, order = builder.bitcast(first, kind.element.as_pointer()), ir.VectorType(ir.IntType(32), LANES)
        places = [builder.gep(corner, [builder.mul(width, width.type(row))]) for row in range(LANES)]
        places = [builder.bitcast(place, first.type) for place in places]
        rows, half = [builder.load(place, align=1) for place in places], LANES // 2
        zips = [order([begin + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for begin in (0, half)]
        for _ in range(half.bit_length()):  # each perfect shuffle rotates the bits of an entry's number by one
            rows = [builder.shuffle_vector(rows[row], rows[row + half], own) for row in range(half) for own in zips]
        for row, place in zip(rows, places, strict=True):
            builder.store(row, place, align=1)

    return types.none(matrix, index), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start bringing ``array[index]`` into the cache. The index may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_locate(context, builder, signature, values)[1], cgutils.voidptr_t)
        flag = ir.IntType(32)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, flag(0), flag(2), flag(1))  # to read, as data

    return types.none(array, index), generate

"""Vectors of eight float64 lanes, for use inside numba kernels.

LLVM maps them to whatever the processor has: one AVX-512 register, two AVX2 registers, four NEON registers.
In a kernel they take `+ - * / < > ==`, with each other or with floats, and the functions defined here.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model
from numpy.polynomial import Chebyshev, Polynomial

from .compiling import intrinsic

LANES = 8

# exp is 0 below this, about 1e-282, which leaves room to multiply by it before reaching slow denormals.
EXP_FLOOR = -650.0

_FLOATS = ir.VectorType(ir.DoubleType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(64), LANES)
_SHORT_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)

_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
_ROUNDER = 1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS  # Adding so large a number rounds to an integer.
# log 2 in two parts, the first so short that its product with an exponent is exact.
_LOG_2_HEAD = 0.693145751953125
_LOG_2_TAIL = 1.4286068203094173e-06


@dataclass(eq=False)
class Vector:
    """A vector during code generation: arithmetic on it emits the instructions that will do the work."""

    builder: ir.IRBuilder
    value: ir.Value

    @classmethod
    def repeat(cls, builder: ir.IRBuilder, scalar: ir.Value, kind: ir.VectorType = _FLOATS) -> Vector:
        first_lane = cls(builder, builder.insert_element(kind(None), scalar, cgutils.int32_t(0)))
        return first_lane.shuffle(first_lane, [0] * kind.count)

    @classmethod
    def load(cls, builder: ir.IRBuilder, address: ir.Value, kind: ir.VectorType = _FLOATS) -> Vector:
        return cls(builder, builder.load(builder.bitcast(address, kind.as_pointer()), align=8))

    def store(self, address: ir.Value) -> None:
        self.builder.store(self.value, self.builder.bitcast(address, self.value.type.as_pointer()), align=8)

    def shuffle(self, other: Vector, picks: Sequence[int]) -> Vector:
        """The lanes numbered `picks` in the concatenation of the two vectors."""
        mask = ir.VectorType(cgutils.int32_t, len(picks))(list(picks))
        return Vector(self.builder, self.builder.shuffle_vector(self.value, other.value, mask))

    def _arithmetic(self, instruction: str, other: Vector | float) -> Vector:
        # "contract" lets a multiplication and an addition fuse; it allows no other reordering.
        emit = getattr(self.builder, instruction)
        return Vector(self.builder, emit(self.value, _value(other), flags=["contract"]))

    def compare(self, relation: str, other: Vector | float) -> Vector:
        return Vector(self.builder, self.builder.fcmp_ordered(relation, self.value, _value(other)))

    def __add__(self, other: Vector | float) -> Vector:
        return self._arithmetic("fadd", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._arithmetic("fsub", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._arithmetic("fmul", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._arithmetic("fdiv", other)


def _value(operand: Vector | float) -> ir.Value:
    return operand.value if isinstance(operand, Vector) else _FLOATS([operand] * LANES)


class _VectorType(types.Type):
    """Numba's name for a vector of floats, or for the vector of flags that a comparison gives."""


_floats, _flags = _VectorType("float_lanes"), _VectorType("flag_lanes")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _FLOATS if numba_type == _floats else _FLAGS)


def _define(function: Callable[..., Any], emit: Callable[..., Vector], result: _VectorType) -> None:
    """Let kernels call `function` on vectors, by running `emit`. A scalar argument fills every lane."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        vectors = [
            Vector(builder, value)
            if isinstance(kind, _VectorType)
            else Vector.repeat(builder, context.cast(builder, value, kind, types.float64))
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return emit(*vectors).value

    class Typing(templates.AbstractTemplate):
        key = function

        def generic(self, arguments: Sequence[types.Type], keywords: Any) -> Any:
            return result(*arguments) if any(isinstance(kind, _VectorType) for kind in arguments) else None

    templates.infer_global(function, types.Function(Typing))
    lower_builtin(function, _VectorType, types.VarArg(types.Any))(lower)
    lower_builtin(function, types.Number, _VectorType)(lower)


_define(operator.add, operator.add, _floats)
_define(operator.iadd, operator.add, _floats)
_define(operator.sub, operator.sub, _floats)
_define(operator.mul, operator.mul, _floats)
_define(operator.imul, operator.mul, _floats)
_define(operator.truediv, operator.truediv, _floats)
_define(operator.lt, lambda left, right: left.compare("<", right), _flags)
_define(operator.gt, lambda left, right: left.compare(">", right), _flags)
_define(operator.eq, lambda left, right: left.compare("==", right), _flags)


def _lanewise(function: Callable[..., Vector]) -> Any:
    _define(function, function, _floats)
    return function


@_lanewise
def where(condition: Vector, if_true: Vector | float, if_false: Vector | float) -> Vector:
    return Vector(
        condition.builder, condition.builder.select(condition.value, _value(if_true), _value(if_false))
    )


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Horner's rule on the even and the odd powers side by side, so that neither waits for the other."""
    square = x * x

    def in_squares(terms: Sequence[float]) -> Vector:
        *lower, second, top = terms
        return reduce(lambda total, term: total * square + term, reversed(lower), square * top + second)

    return in_squares(coefficients[1::2]) * x + in_squares(coefficients[::2])


def _in_lowest_bits(x: Vector) -> Vector:
    """The n of x = n log 2 + r, with |r| <= log(2) / 2, as a biased exponent at the end of the mantissa."""
    return x * (1 / math.log(2)) + _ROUNDER


@_lanewise
def exp_remainder(x: Vector) -> Vector:
    """The r of exp(x) = exp_scale(x) * small_exp(r), for x below 700."""
    n = _in_lowest_bits(x) - _ROUNDER
    return where(x.compare("<", EXP_FLOOR), 0.0, x - n * _LOG_2_HEAD - n * _LOG_2_TAIL)


@_lanewise
def exp_scale(x: Vector) -> Vector:
    """The power of two nearest to exp(x); 0 below EXP_FLOOR."""
    builder = x.builder
    exponent = builder.bitcast(_in_lowest_bits(x).value, _INTEGERS)
    bits = builder.shl(exponent, _INTEGERS([_MANTISSA_BITS] * LANES))
    return where(x.compare("<", EXP_FLOOR), 0.0, Vector(builder, builder.bitcast(bits, _FLOATS)))


@_lanewise
def small_exp(r: Vector) -> Vector:
    """Taylor's series, less the Chebyshev polynomial that cancels its last term: as close, but shorter."""
    taylor = Polynomial([1 / math.factorial(power) for power in range(13)])
    ripple = Chebyshev.basis(12, [-math.log(2) / 2, math.log(2) / 2]).convert(kind=Polynomial)
    return _polynomial(r, (taylor - ripple * (taylor.coef[-1] / ripple.coef[-1])).coef[:12].tolist())


@_lanewise
def log(x: Vector) -> Vector:
    """For normal positive x, or NaN. With x = 2**n m and m near 1, log(m) is 2 atanh((m - 1) / (m + 1))."""
    builder = x.builder
    shift = _INTEGERS([_MANTISSA_BITS] * LANES)
    bits = builder.bitcast(x.value, _INTEGERS)
    exponent = builder.ashr(builder.sub(bits, builder.bitcast(_value(math.sqrt(0.5)), _INTEGERS)), shift)
    m = Vector(builder, builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), _FLOATS))
    n = Vector(builder, builder.sitofp(builder.trunc(exponent, _SHORT_INTEGERS), _FLOATS))
    ratio = (m - 1.0) / (m + 1.0)
    series = _polynomial(ratio * ratio, [2 / power for power in range(1, 21, 2)])
    return where(x.compare("==", x), ratio * series + n * math.log(2), x)


@intrinsic
def splat(typing_context: Any, scalar: types.Type) -> Any:
    """`scalar` in every lane."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        return Vector.repeat(builder, context.cast(builder, values[0], scalar, types.float64)).value

    return _floats(scalar), lower


@intrinsic
def lane_numbers(typing_context: Any) -> Any:
    """0, 1, ..., 7."""
    return _floats(), lambda *_: _FLOATS([float(lane) for lane in range(LANES)])


def _address(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
    """The address of matrix[row, column], for a call whose arguments begin with those three."""
    matrix = context.make_array(signature.args[0])(context, builder, values[0])
    return cgutils.get_item_pointer(context, builder, signature.args[0], matrix, values[1:3])


@intrinsic
def load(typing_context: Any, matrix: types.Array, row: types.Type, column: types.Type) -> Any:
    """matrix[row, column : column + 8], unchecked."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        return Vector.load(builder, _address(context, builder, signature, values)).value

    return _floats(matrix, types.intp, types.intp), lower


@intrinsic
def store(
    typing_context: Any, matrix: types.Array, row: types.Type, column: types.Type, x: types.Type
) -> Any:
    """matrix[row, column : column + 8] = x, unchecked."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> None:
        Vector(builder, values[3]).store(_address(context, builder, signature, values))

    return types.none(matrix, types.intp, types.intp, _floats), lower


@intrinsic
def gather(
    typing_context: Any, matrix: types.Array, row: types.Type, column: types.Type, stride: types.Type
) -> Any:
    """matrix[row + stride * lane, column] as floats. Row 0 stands in for rows beyond either end."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        array, first, column, stride = values
        count = builder.extract_value(context.make_array(matrix)(context, builder, array).shape, 0)
        rows = [builder.add(first, builder.mul(stride, stride.type(lane))) for lane in range(LANES)]
        result = cgutils.alloca_once(builder, _FLOATS)

        def exists(row: ir.Value) -> ir.Value:
            return builder.icmp_unsigned("<", row, count)

        def read(rows: list[ir.Value]) -> None:
            vector = _FLOATS(None)
            for lane, row in enumerate(rows):
                cell = builder.load(_address(context, builder, signature, [array, row, column]))
                cell = context.cast(builder, cell, matrix.dtype, types.float64)
                vector = builder.insert_element(vector, cell, cgutils.int32_t(lane))
            builder.store(vector, result)

        with builder.if_else(builder.and_(exists(rows[0]), exists(rows[-1])), likely=True) as (
            inside,
            outside,
        ):
            with inside:
                read(rows)
            with outside:
                read([builder.select(exists(row), row, row.type(0)) for row in rows])
        return builder.load(result)

    return _floats(matrix, types.intp, types.intp, types.intp), lower


@intrinsic
def prefetch(typing_context: Any, matrix: types.Array, row: types.Type, column: types.Type) -> Any:
    """Start to bring matrix[row, column] into the second-level cache. Harmless beyond the matrix's end."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> None:
        address = builder.bitcast(_address(context, builder, signature, values), cgutils.voidptr_t)
        for_reading, locality, as_data = map(cgutils.int32_t, (0, 2, 1))
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] + [cgutils.int32_t] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, for_reading, locality, as_data])

    return types.none(matrix, types.intp, types.intp), lower

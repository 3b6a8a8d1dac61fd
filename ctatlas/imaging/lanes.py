"""A numba type for 32 numbers that are worked on at once.

Numba widens small integers to 64 bits and cannot rule out aliasing, so its own vectoriser gives up
on the registration's inner loops. These operations are LLVM's portable vector instructions, which
it lowers to whatever the processor has. Nothing here checks bounds. Offsets count elements from
the start of a contiguous array, whatever its shape.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 32


class Lanes(types.Type):
    """`WIDTH` values of float32 or of an unsigned integer type."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, WIDTH))


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    vector = values[0].type
    suffix = f"v{vector.count}{vector.element.intrinsic_name}"
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, values)


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), picks)
    return builder.shuffle_vector(first, second, mask)


def _converted(context: Any, builder: Any, value: Any, source: Any, dtype: Any) -> Any:
    """`value` as lanes of `dtype`: a scalar is repeated, and floats are truncated to integers."""
    target = context.get_value_type(Lanes(dtype))
    if not isinstance(source, Lanes):
        scalar = context.cast(builder, value, source, dtype)
        first = builder.insert_element(ir.Constant(target, None), scalar, ir.IntType(32)(0))
        return _shuffle(builder, first, first, [0] * WIDTH)
    if source.dtype == dtype:
        return value
    if dtype == types.float32:
        return builder.uitofp(value, target)
    return builder.trunc(builder.fptosi(value, ir.VectorType(ir.IntType(32), WIDTH)), target)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = context.get_value_type(Lanes(array_type.dtype))
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


@intrinsic
def load(_typing: Any, array: Any, offset: Any) -> Any:
    """The `WIDTH` elements from `offset` on."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, *values), align=1)

    return Lanes(array.dtype)(array, types.intp), generate


@intrinsic
def store(_typing: Any, array: Any, offset: Any, value: Any) -> Any:
    """Write lanes, or one scalar repeated, from `offset` on."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        lanes = _converted(context, builder, values[2], value, array.dtype)
        builder.store(lanes, _address(context, builder, array, *values[:2]), align=1)

    return types.none(array, types.intp, value), generate


def _lanewise(on_floats: Callable[..., Any], on_integers: str | None = None) -> Any:
    """An operation on lanes and lanes or a scalar. If either is a float, so is the result."""

    @intrinsic
    def operation(_typing: Any, first: Any, second: Any) -> Any:
        is_float = any(isinstance(getattr(t, "dtype", t), types.Float) for t in (first, second))
        dtype = types.float32 if is_float or on_integers is None else first.dtype

        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            a = _converted(context, builder, values[0], first, dtype)
            b = _converted(context, builder, values[1], second, dtype)
            if dtype == types.float32:
                return on_floats(builder, a, b)
            return _call(builder, str(on_integers), a.type, a, b)

        return Lanes(dtype)(first, second), generate

    return operation


def _overload(symbol: Any, operation: Any) -> None:
    @overload(symbol, jit_options={"forceinline": True})
    def typed(first, second):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        if isinstance(first, Lanes):
            return lambda first, second: operation(first, second)  # noqa: PLW0108
        return None


minimum = _lanewise(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y), "umin")
maximum = _lanewise(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y), "umax")

# Integer sums and differences saturate.
_overload(operator.add, _lanewise(ir.IRBuilder.fadd, "uadd.sat"))
_overload(operator.sub, _lanewise(ir.IRBuilder.fsub, "usub.sat"))
_overload(operator.mul, _lanewise(ir.IRBuilder.fmul))
_overload(operator.truediv, _lanewise(ir.IRBuilder.fdiv))


@intrinsic
def total(_typing: Any, lanes: Any) -> Any:
    """The sum of float lanes, always added in the same order."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        vector = values[0]
        while (half := vector.type.count // 2) > 0:
            low = _shuffle(builder, vector, vector, list(range(half)))
            high = _shuffle(builder, vector, vector, list(range(half, 2 * half)))
            vector = builder.fadd(low, high)
        return builder.extract_element(vector, ir.IntType(32)(0))

    return types.float32(lanes), generate


@intrinsic
def absolute_difference(_typing: Any, first: Any, second: Any) -> Any:
    """The sum of absolute differences between two tuples of four lanes of bytes."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        def joined(rows: Any) -> Any:
            a, b, c, d = cgutils.unpack_tuple(builder, rows)
            halves = [_shuffle(builder, *two, list(range(2 * WIDTH))) for two in ((a, b), (c, d))]
            return _shuffle(builder, halves[0], halves[1], list(range(4 * WIDTH)))

        a, b = joined(values[0]), joined(values[1])
        size = builder.sub(
            _call(builder, "umax", a.type, a, b), _call(builder, "umin", a.type, a, b)
        )
        wide = builder.zext(size, ir.VectorType(ir.IntType(16), 4 * WIDTH))
        return builder.zext(
            _call(builder, "vector.reduce.add", ir.IntType(16), wide), ir.IntType(32)
        )

    return types.int32(first, second), generate

"""Reading a tensor's memory from numba, which has neither float16 nor bfloat16, nor a vector min and max.

A `tag` is a scalar whose type stands for the tensor's dtype. Its value is not used.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

TAGS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.bfloat16: types.uint16,
    torch.float16: types.int16,
}
LANES = 8
intrinsic: Any = extending.intrinsic  # numba's own annotation keeps the typing context as a parameter
_FINITE = ("nnan", "nsz")


def _real(tag: Any) -> Any:
    return types.float64 if tag == types.float64 else types.float32


def _load(context: Any, builder: Any, tag: Any, address: Any, index: Any, lanes: int = 1) -> Any:
    def wide(scalar: Any) -> Any:
        return scalar if lanes == 1 else ir.VectorType(scalar, lanes)

    def constant(scalar: Any, value: float) -> Any:
        return ir.Constant(wide(scalar), value if lanes == 1 else [value] * lanes)

    stored, int32, float32 = context.get_value_type(tag), ir.IntType(32), ir.FloatType()
    pointer = builder.gep(builder.inttoptr(address, stored.as_pointer()), [index])
    value = builder.load(builder.bitcast(pointer, wide(stored).as_pointer()), align=1)
    if isinstance(tag, types.Float):
        return value
    bits = builder.shl(builder.zext(value, wide(int32)), constant(int32, 16))
    if tag == TAGS[torch.bfloat16]:
        return builder.bitcast(bits, wide(float32))
    # float16: move the exponent and fraction to float32's places, then correct the exponent's bias by multiplying.
    moved = builder.and_(builder.ashr(bits, constant(int32, 3)), constant(int32, -0x70002000))
    scaled = builder.fmul(builder.bitcast(moved, wide(float32)), constant(float32, 2.0**112))
    exponent = constant(int32, 0x7C000000)
    special = builder.icmp_unsigned("==", builder.and_(bits, exponent), exponent)
    infinite = builder.bitcast(builder.or_(moved, constant(int32, 0x7F800000)), wide(float32))
    return builder.select(special, infinite, scaled)


@intrinsic
def read(typing: Any, tag: Any, address: Any, index: Any) -> Any:
    """The element at `index`, as float32, or as float64 from a float64 tensor."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(context, builder, tag, args[1], args[2])

    return _real(tag)(tag, types.int64, types.int64), generate


@intrinsic
def real(typing: Any, tag: Any, value: Any) -> Any:
    """`value` in the type that `read` gives."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, args[1], value, signature.return_type)

    return _real(tag)(tag, value), generate


@intrinsic
def add32(typing: Any, total: Any, step: Any) -> Any:
    """A sum that stays int32; numba would widen it, which halves the vector's lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.add(*args)

    return types.int32(types.int32, types.int32), generate


def _picker(name: str) -> Any:
    # From a comparison, LLVM makes a masked store of `low[c] = min(low[c], x)`, which AMD's cores are slow at.
    def typer(typing: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            scalar = args[0].type
            function = builder.module.declare_intrinsic(name, [scalar], ir.FunctionType(scalar, [scalar, scalar]))
            return builder.call(function, args, fastmath=_FINITE)

        return a(a, a), generate

    return intrinsic(typer)


lesser, greater = _picker("llvm.minnum"), _picker("llvm.maxnum")


@intrinsic
def extremes(typing: Any, tag: Any, address: Any, start: Any, count: Any) -> Any:
    """The min and max of `count` finite elements, at least LANES of them.

    The last vector overlaps the one before it, so a 7x7 map needs no scalar tail.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, address, start, count = args
        last = builder.add(start, builder.sub(count, count.type(LANES)))
        tail = _load(context, builder, tag, address, last, LANES)
        cells = {order: cgutils.alloca_once_value(builder, tail) for order in "<>"}

        def pick(order: str, a: Any, b: Any) -> Any:
            return builder.select(builder.fcmp_ordered(order, a, b, flags=_FINITE), a, b, flags=_FINITE)

        with cgutils.for_range_slice(builder, start, last, count.type(LANES)) as (index, _):
            vector = _load(context, builder, tag, address, index, LANES)
            for order, cell in cells.items():
                builder.store(pick(order, vector, builder.load(cell)), cell)
        results = []
        for order, cell in cells.items():
            vector, half = builder.load(cell), LANES
            while half := half // 2:
                lanes = ir.Constant(ir.VectorType(ir.IntType(32), LANES), [i ^ half for i in range(LANES)])
                vector = pick(order, vector, builder.shuffle_vector(vector, vector, lanes))
            results.append(builder.extract_element(vector, ir.IntType(32)(0)))
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(_real(tag), 2)(tag, types.int64, types.int64, types.int64), generate


@intrinsic
def kept(typing: Any, address: Any, index: Any) -> Any:
    """The element at `index` of a boolean tensor."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], ir.IntType(8).as_pointer()), [args[1]]))

    return types.uint8(types.int64, types.int64), generate

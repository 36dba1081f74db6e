"""The primitives of `vectors.py` for Numba, as LLVM's vector instructions."""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pytensor_fastpath.backends.vectors import LIBRARY

_FEATURES = numba.config.CPU_FEATURES
_FEATURES = get_host_cpu_features() if _FEATURES is None else _FEATURES
VECTOR_BITS = 512 if "+avx2" in _FEATURES else 256  # LLVM splits what one register cannot hold

PRIMITIVES: dict[str, Any] = {}


class _Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = VECTOR_BITS // dtype.bitwidth
        self.mantissa = 52 if dtype.bitwidth == 64 else 23
        super().__init__(f"{type(self).__name__}({dtype})")

    def of(self, element: Any) -> Any:
        return ir.VectorType(element, self.lanes)

    @property
    def floats(self) -> Any:
        return self.of(ir.DoubleType() if self.dtype.bitwidth == 64 else ir.FloatType())

    @property
    def bits(self) -> Any:
        return self.of(ir.IntType(self.dtype.bitwidth))


class Vector(_Lanes):
    pass


class Mask(_Lanes):
    pass


@register_model(Vector)
@register_model(Mask)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        llvm = kind.floats if isinstance(kind, Vector) else kind.of(ir.IntType(1))
        super().__init__(manager, kind, llvm)


def _repeated(builder: Any, kind: _Lanes, number: Any) -> Any:
    first = builder.insert_element(kind.floats(ir.Undefined), number, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, kind.of(cgutils.int32_t)(None))


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `emit(builder, vector type, *operands)`, with plain numbers put in every lane."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kinds = (*signature.args, signature.return_type)
        kind = next(k for k in kinds if isinstance(k, _Lanes))
        operands = [
            _repeated(builder, kind, context.cast(builder, value, given, kind.dtype))
            if isinstance(given, types.Number)
            else value
            for given, value in zip(signature.args, arguments, strict=True)
        ]
        return emit(builder, kind, *operands)

    return lower


def _operator(
    function: Any, operand: type[_Lanes], result: type[_Lanes], emit: Callable[..., Any]
) -> None:
    def typer(*kinds: Any) -> Any:
        return next((result(k.dtype) for k in kinds if isinstance(k, operand)), None)

    if function in (operator.neg, operator.invert):
        type_callable(function)(lambda context: lambda a: typer(a))
        forms: list[tuple[type, ...]] = [(operand,)]
    else:
        type_callable(function)(lambda context: lambda a, b: typer(a, b))
        forms = [(operand, operand), (operand, types.Number), (types.Number, operand)]
    for form in forms:
        lower_builtin(function, *form)(_lowering(emit))


def _instruction(name: str, *leading: str) -> Callable[..., Any]:
    return lambda builder, kind, *operands: getattr(builder, name)(*leading, *operands)


for _name, _instruction_name in (
    ("add", "fadd"),
    ("sub", "fsub"),
    ("mul", "fmul"),
    ("truediv", "fdiv"),
    ("neg", "fneg"),
):
    _operator(getattr(operator, _name), Vector, Vector, _instruction(_instruction_name))
for _name, _sign in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "==")):
    _operator(getattr(operator, _name), Vector, Mask, _instruction("fcmp_ordered", _sign))
_operator(operator.ne, Vector, Mask, _instruction("fcmp_unordered", "!="))
for _name in ("and_", "or_", "xor"):
    _operator(getattr(operator, _name), Mask, Mask, _instruction(_name))
_operator(operator.invert, Mask, Mask, _instruction("not_"))


def _primitive(
    name: str,
    arity: int,
    emit: Callable[..., Any],
    result: Callable[[Any], Any] = lambda first: Vector(first.dtype),
) -> None:
    def typed(*kinds: Any) -> Any:
        return result(kinds[0])(*kinds), _lowering(emit)

    # Numba reads the number of parameters from the function itself.
    PRIMITIVES[name] = intrinsic(
        [lambda _, a: typed(a), lambda _, a, b: typed(a, b), lambda _, a, b, c: typed(a, b, c)][
            arity - 1
        ]
    )


def _call(builder: Any, name: str, operands: Any) -> Any:
    signature = ir.FunctionType(operands[0].type, [x.type for x in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, kind, *operands: _call(
        builder, f"llvm.{name}.v{kind.lanes}f{kind.dtype.bitwidth}", operands
    )


def _lanewise(name: str) -> Callable[..., Any]:
    def emit(builder: Any, kind: _Lanes, *operands: Any) -> Any:
        result = operands[0]
        for lane in map(cgutils.int32_t, range(kind.lanes)):
            numbers = [builder.extract_element(x, lane) for x in operands]
            value = _call(builder, name + "f" * (kind.dtype.bitwidth == 32), numbers)
            result = builder.insert_element(result, value, lane)
        return result

    return _llvm(name) if name in ("floor", "ceil", "trunc", "rint") else emit


def _to_single(builder: Any, kind: _Lanes, x: Any) -> Any:
    return builder.fpext(builder.fptrunc(x, kind.of(ir.FloatType())), kind.floats)


def _shift_to_exponent(builder: Any, kind: _Lanes, x: Any) -> Any:
    shifted = builder.shl(builder.bitcast(x, kind.bits), kind.bits([kind.mantissa] * kind.lanes))
    return builder.bitcast(shifted, kind.floats)


def _shift_from_exponent(builder: Any, kind: _Lanes, x: Any) -> Any:
    shifted = builder.lshr(builder.bitcast(x, kind.bits), kind.bits([kind.mantissa] * kind.lanes))
    base = builder.bitcast(kind.floats([2.0**kind.mantissa] * kind.lanes), kind.bits)
    return builder.bitcast(builder.or_(shifted, base), kind.floats)


def _any_lane(builder: Any, kind: _Lanes, mask: Any) -> Any:
    word = ir.IntType(kind.lanes)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, word), word(0))


def _lane_sum(builder: Any, kind: _Lanes, x: Any) -> Any:
    while (half := x.type.count // 2) > 0:
        places = ir.VectorType(cgutils.int32_t, half)
        halves = (places(list(range(start, start + half))) for start in (0, half))
        x = builder.fadd(*(builder.shuffle_vector(x, x, which) for which in halves))
    return builder.extract_element(x, cgutils.int32_t(0))


_primitive("splat", 1, lambda builder, kind, x: x, Vector)
_primitive("select", 3, _instruction("select"))
_primitive("fused", 3, _llvm("fmuladd"))
_primitive("root", 1, _llvm("sqrt"))
_primitive("magnitude", 1, _llvm("fabs"))
_primitive("to_single", 1, _to_single)
_primitive("shift_to_exponent", 1, _shift_to_exponent)
_primitive("shift_from_exponent", 1, _shift_from_exponent)
_primitive("any_lane", 1, _any_lane, lambda first: types.boolean)
_primitive("lane_sum", 1, _lane_sum, lambda first: first.dtype)
for _name, _arity in LIBRARY.items():
    _primitive(f"lanewise_{_name}", _arity, _lanewise(_name))


def _address(context: Any, builder: Any, array: Any, arguments: Any, count: int) -> Any:
    """Where `count` entries start. Checked only if Numba's own indices are."""
    memory, offset = context.make_array(array)(context, builder, arguments[0]), arguments[1]
    if context.enable_boundscheck:
        for index in (offset, builder.add(offset, offset.type(count - 1))):
            cgutils.do_boundscheck(context, builder, index, memory.nitems)
    return builder.gep(memory.data, [offset], inbounds=True)


@intrinsic
def _lane_count(_: Any, array: Any) -> Any:
    lanes = Vector(array.dtype).lanes
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, lanes)


@intrinsic
def _load(_: Any, array: Any, offset: Any) -> Any:
    kind = Vector(array.dtype)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _address(context, builder, array, arguments, kind.lanes)
        return builder.load(builder.bitcast(first, kind.floats.as_pointer()), align=4)

    return kind(array, types.intp), lower


@intrinsic
def _store(_: Any, array: Any, offset: Any, kind: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _address(context, builder, array, arguments, kind.lanes)
        builder.store(arguments[2], builder.bitcast(first, kind.floats.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, kind), lower


@intrinsic
def _spread(_: Any, array: Any, offset: Any) -> Any:
    kind = Vector(array.dtype)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        number = builder.load(_address(context, builder, array, arguments, 1))
        return _repeated(builder, kind, number)

    return kind(array, types.intp), lower


@intrinsic
def _nonzero_bytes(_: Any, word: Any) -> Any:
    kind = Mask(types.float64)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        used = builder.trunc(arguments[0], ir.IntType(8 * kind.lanes))
        flags = builder.bitcast(used, kind.of(ir.IntType(8)))
        return builder.icmp_unsigned("!=", flags, flags.type(None))

    return kind(types.uint64), lower


PRIMITIVES.update(lane_count=_lane_count, load=_load, store=_store, spread=_spread)
PRIMITIVES.update(nonzero_bytes=_nonzero_bytes)

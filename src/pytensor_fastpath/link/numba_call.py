"""The Numba form of every `LoopOp`: one intrinsic, which leaves Numba nothing to infer."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from pytensor.graph.basic import Apply
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pytensor_fastpath.compiler.codegen.native import NativeKernel
from pytensor_fastpath.link.op import LoopOp

_WORD, _STATUS = ir.IntType(64), ir.IntType(32)


def _described(context: Any, builder: Any, kind: Any, value: Any, dtype: str) -> list[Any]:
    """An argument's address, lengths and strides. Stock passes a bare number for some scalars."""
    if not isinstance(kind, numba.types.Array):
        element = numba.from_dtype(np.dtype(dtype))
        number = context.get_value_as_data(
            builder, element, context.cast(builder, value, kind, element)
        )
        return [builder.ptrtoint(cgutils.alloca_once_value(builder, number), _WORD)]
    array = context.make_array(kind)(context, builder, value)
    lengths, strides = (cgutils.unpack_tuple(builder, x) for x in (array.shape, array.strides))
    return [builder.ptrtoint(array.data, _WORD), *lengths, *strides]


def _empty(context: Any, builder: Any, kind: Any, shape: list[Any]) -> Any:
    steps = [_WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for length in reversed(shape):
        steps.insert(0, builder.mul(steps[0], length))
    owner = context.nrt.meminfo_alloc_aligned(builder, steps[0], 64)
    array = context.make_array(kind)(context, builder)
    data = builder.bitcast(context.nrt.meminfo_data(builder, owner), array.data.type)
    return populate_array(array, data, shape, steps[1:], steps[-1], owner)


def _launcher(kernel: NativeKernel, node: Apply) -> Any:
    kinds = [
        numba.types.Array(numba.from_dtype(np.dtype(x.dtype)), x.ndim, "C") for x in node.outputs
    ]
    returned = numba.types.Tuple(kinds) if len(kinds) > 1 else kinds[0]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = zip(
            signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), node.inputs, strict=True
        )
        inputs = [_described(context, builder, kind, value, x.dtype) for kind, value, x in given]
        shapes = [
            [_WORD(n) if isinstance(n, int) else inputs[n[0]][1 + n[1]] for n in lengths]
            for _, lengths in kernel.results
        ]
        arrays = [_empty(context, builder, *pair) for pair in zip(kinds, shapes, strict=True)]
        words = [word for own in inputs for word in own]
        words += [builder.ptrtoint(array.data, _WORD) for array in arrays]
        words.append(_WORD(0))  # the results' types promise C order
        memory = cgutils.alloca_once(builder, _WORD, size=len(words))
        for n, word in enumerate(words):
            builder.store(word, builder.gep(memory, [_WORD(n)]))
        entry = ir.FunctionType(_STATUS, [memory.type])
        status = builder.call(
            cgutils.get_or_insert_function(builder.module, entry, kernel.name), [memory]
        )
        values = [array._getvalue() for array in arrays]
        result = context.make_tuple(builder, returned, values) if len(values) > 1 else values[0]
        with builder.if_then(cgutils.is_not_null(builder, status), likely=False):
            context.nrt.decref(builder, returned, result)
            for number, (kind, message) in enumerate(kernel.errors, 1):
                with builder.if_then(builder.icmp_signed("==", status, _STATUS(number))):
                    context.call_conv.return_user_exc(builder, kind, (message,))
            context.call_conv.return_exc(builder)  # after an interrupt
        return result

    def typed(typing_context: Any, *inputs: Any) -> Any:
        for n, (kind, x) in enumerate(zip(inputs, node.inputs, strict=True)):
            expected = numba.from_dtype(np.dtype(x.dtype)), x.ndim
            if (kind.dtype, kind.ndim) != expected if hasattr(kind, "ndim") else x.ndim:
                raise numba.TypingError(f"input {n} of {node.op} must be a {x.type}, not {kind}")
        return returned(numba.types.StarArgTuple.from_types(inputs)), generate

    return intrinsic(typed)


@register_funcify_and_cache_key(LoopOp)
def _funcify(op: LoopOp, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str | None]:
    kernel = op.get_params(node)
    names = ", ".join(f"x{n}" for n in range(len(node.inputs)))
    source = f"def run_kernel({names}):\n    return launch({names})"
    function = compile_numba_function_src(source, "run_kernel", {"launch": _launcher(kernel, node)})
    # Numba's cache would hand back a copy of such a class, which no `except` catches.
    is_local = any(
        "<locals>" in kind.__qualname__ or kind.__module__ == "__main__"
        for kind, _ in kernel.errors
    )
    return numba_njit(function), None if is_local else kernel.name

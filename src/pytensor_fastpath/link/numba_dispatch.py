"""The Numba form of every `KernelOp`. Imported along with PyTensor's own Numba dispatch."""

import ast
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.extending import intrinsic
from pytensor import config
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pytensor_fastpath.compiler.frontend import language, lapack
from pytensor_fastpath.link import numba_lapack
from pytensor_fastpath.link.kernel_op import KernelOp, digest
from pytensor_fastpath.link.specialise import Program

_jit = numba_njit(fastmath=False, error_model="numpy")
_reordering_jit = numba_njit(fastmath={"reassoc"}, error_model="numpy")
_inlining_jit = numba.njit(
    fastmath=False, error_model="numpy", forceinline=True, no_cpython_wrapper=True
)


@intrinsic
def check_signals(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def call(name: str, result: Any) -> Any:
            function = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(result, []), name
            )
            return cgutils.is_not_null(builder, builder.call(function, []))

        # nutpie's threads are not Python's, and leave signals to the main one.
        with (
            builder.if_then(call("PyGILState_GetThisThreadState", cgutils.voidptr_t)),
            builder.if_then(call("PyGILState_Check", cgutils.int32_t)),
            builder.if_then(call("PyErr_CheckSignals", cgutils.int32_t), likely=False),
        ):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return numba.none(), generate


@intrinsic
def _key_bits(typing_context: Any, key: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not isinstance(key, numba.types.Float):
            return context.cast(builder, arguments[0], key, numba.int64)
        wide = context.cast(builder, arguments[0], key, numba.float64)
        return builder.bitcast(builder.fadd(wide, wide.type(0)), ir.IntType(64))  # -0.0 + 0 is 0.0

    return numba.int64(key), generate


@_jit
def _is_by_columns(x: Any) -> bool:
    return x.flags.f_contiguous or 0 < abs(x.strides[0]) < abs(x.strides[1])


@_jit
def _dot_packed(a: Any, b: Any, out: Any) -> None:
    if _is_by_columns(b):
        np.dot(a, np.asfortranarray(b), out)
    else:
        np.dot(a, np.ascontiguousarray(b), out)


@_jit
def _dot(a: Any, b: Any, out: Any) -> None:
    # Numba copies an operand unless its type, not just its memory, is contiguous.
    if a.size == 0 or b.size == 0:
        out[:] = 0
    elif _is_by_columns(a):
        _dot_packed(np.asfortranarray(a), b, out)
    else:
        _dot_packed(np.ascontiguousarray(a), b, out)


@_jit
def _matmul(a: Any, b: Any) -> Any:
    out = np.empty(tuple_setitem(a.shape, a.ndim - 1, b.shape[-1]), a.dtype)
    if a.ndim == 2:
        _dot(a, b, out)
    else:
        for i in range(len(out)):
            _dot(a[i], b[i], out[i])
    return out


_PRIMITIVES = {
    "np": np,
    "simd_range": range,
    "sum_range": range,
    "check_signals": check_signals,
    "key_bits": _key_bits,
    "sort_in_place": _jit(language.sort_in_place),
    "with_length": tuple_setitem,
    "matmul": _matmul,
    "matmul_into": _dot,
    "flat": _jit(language.flat),
    "fold": _jit(language.fold),
    "inlined": language.inlined,
    **numba_lapack.PRIMITIVES,
}
# All that shapes a kernel's machine code, besides its own source.
_ENVIRONMENT = digest(
    *map(inspect.getsource, (language, lapack, numba_lapack)),
    Path(__file__).read_text(),
    str(numba.config.BOUNDSCHECK),
)


# Helpers that programs have in common are compiled once.
_dispatchers: dict[Any, Callable[..., Any]] = {}


def compile_program(program: Program) -> tuple[Callable[..., Any], str]:
    return _compiled(program, config.numba__fastmath)


@cache
def _compiled(program: Program, may_reorder: bool) -> tuple[Callable[..., Any], str]:
    namespace = {"__name__": __name__, **_PRIMITIVES}
    exec(program.source, namespace)
    for function in program.functions:
        source = namespace[function.name]
        names = source.__code__.co_names
        reorders = may_reorder and "sum_range" in names
        identity = ast.dump(function), reorders, tuple(map(namespace.get, names))
        if identity not in _dispatchers:
            jit = _reordering_jit if reorders else _jit
            _dispatchers[identity] = (_inlining_jit if function.decorator_list else jit)(source)
        namespace[function.name] = _dispatchers[identity]
    return namespace[program.entry.name], digest(program.source, str(may_reorder), _ENVIRONMENT)


@register_funcify_and_cache_key(KernelOp)
def _funcify(op: KernelOp, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    return compile_program(op.program(node))

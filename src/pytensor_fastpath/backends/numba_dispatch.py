"""The Numba form of every `KernelOp`. Imported along with PyTensor's own Numba dispatch."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.tuple import tuple_setitem
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pytensor_fastpath.backends import language
from pytensor_fastpath.backends.kernel_op import KernelOp, digest
from pytensor_fastpath.backends.specialise import Program

# Exactly the liberties that the C form takes: reordered sums, and fused multiply-adds.
_jit = numba_njit(fastmath={"reassoc", "contract"}, error_model="numpy")

_PRIMITIVES = {
    "np": np,
    "simd_range": range,
    "with_length": tuple_setitem,
    "flat": _jit(language.flat),
    "fold": _jit(language.fold),
}


@cache
def _compile(program: Program) -> tuple[Callable[..., Any], str]:
    namespace = {"__name__": __name__, **_PRIMITIVES}
    exec(program.source, namespace)
    for function in program.functions:
        namespace[function.name] = _jit(namespace[function.name])
    key = digest(program.source, inspect.getsource(language), str(numba.config.BOUNDSCHECK))
    return namespace[program.entry.name], key


@register_funcify_and_cache_key(KernelOp)
def _funcify(op: KernelOp, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    return _compile(op.program(node))

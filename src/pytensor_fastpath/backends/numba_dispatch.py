"""The Numba form of every `KernelOp`. Imported along with PyTensor's own Numba dispatch."""

import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.extending import intrinsic
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pytensor_fastpath.backends import language
from pytensor_fastpath.backends.kernel_op import KernelOp, digest
from pytensor_fastpath.backends.specialise import Program

# Exactly the liberties that the C form takes: reordered sums, and fused multiply-adds.
_jit = numba_njit(fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


@intrinsic
def _word_at(typing_context: Any, data: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = context.make_array(data)(context, builder, arguments[0]).data
        word = context.get_value_type(numba.uint64)
        address = builder.bitcast(builder.gep(first, [arguments[1]]), word.as_pointer())
        return builder.load(address, align=1, typ=word)

    return numba.uint64(data, numba.intp), generate


_PRIMITIVES = {
    "np": np,
    "simd_range": range,
    "with_length": tuple_setitem,
    "word_at": _word_at,
    "flat": _jit(language.flat),
    "fold": _jit(language.fold),
}
# All that shapes a kernel's machine code, besides its own source.
_ENVIRONMENT = digest(
    inspect.getsource(language), Path(__file__).read_text(), str(numba.config.BOUNDSCHECK)
)


@cache
def _compile(program: Program) -> tuple[Callable[..., Any], str]:
    namespace = {"__name__": __name__, **_PRIMITIVES}
    exec(program.source, namespace)
    for function in program.functions:
        namespace[function.name] = _jit(namespace[function.name])
    return namespace[program.entry.name], digest(program.source, _ENVIRONMENT)


@register_funcify_and_cache_key(KernelOp)
def _funcify(op: KernelOp, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    return _compile(op.program(node))

"""Compiles foreign nodes with Numba, into a C function as `runtime/python_calls.py` describes."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.errors import NumbaError as NumbaError
from numba.extending import intrinsic
from pytensor.graph.basic import Apply, Variable
from pytensor.scalar import ScalarType

from pytensor_fastpath.compiler.foreign.nodes import inputs_of, numba_function
from pytensor_fastpath.compiler.ir.statements import Status
from pytensor_fastpath.compiler.runtime import python_calls

_WORD = ir.IntType(64)
_SOURCE = """
def call(block, addresses, words, results):
    try:
        {outputs}, = function({arguments})
    except Exception:
        return {declined}
    return {deliveries}
"""


@intrinsic(prefer_literal=True)
def _deliver(typing_context: Any, block: Any, results: Any, number: Any, ndim: Any, x: Any) -> Any:
    """Calls `fastpath_deliver`. Unlike an address, the array stays alive until that returns."""
    if x.ndim != max(ndim.literal_value, 1):
        raise numba.TypingError("a result has another number of axes than its type")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(x)(context, builder, arguments[-1])
        pointers = array.data, cgutils.alloca_once_value(builder, array.shape)
        words = [*arguments[:3], *(builder.ptrtoint(pointer, _WORD) for pointer in pointers)]
        prototype = ir.FunctionType(_WORD, [_WORD] * len(words))
        address = _WORD(python_calls.addresses()["fastpath_deliver"])
        return builder.call(builder.inttoptr(address, prototype.as_pointer()), words)

    return numba.int64(block, results, number, ndim, x), generate


def c_function(nodes: Sequence[Apply], outputs: Sequence[Variable]) -> Any:
    arguments, first = [], 0
    for x in inputs_of(nodes):
        lengths = "".join(f"words[{first + 1 + axis}], " for axis in range(x.type.ndim))
        array = f"numba.carray(addresses[{first}], ({lengths}), {_dtype(x)})"
        arguments.append(f"{array}.item()" if isinstance(x.type, ScalarType) else array)
        first += 1 + x.type.ndim
    deliveries = (
        f"deliver(block, results, {n}, {x.type.ndim},"
        f" np.ascontiguousarray(np.asarray(y{n}, {_dtype(x)})))"
        for n, x in enumerate(outputs)
    )
    source = _SOURCE.format(
        outputs=", ".join(f"y{n}" for n in range(len(outputs))),
        arguments=", ".join(arguments),
        declined=Status.DECLINED.value,
        deliveries=" or ".join(deliveries),
    )
    scope = {"function": numba_function(nodes, outputs), "deliver": _deliver}
    exec(source, scope := scope | {"np": np, "numba": numba})
    word, pointer = numba.int64, numba.types.CPointer
    return numba.cfunc(word(word, pointer(numba.types.voidptr), pointer(word), word))(scope["call"])


def _dtype(x: Variable) -> str:
    return "np.bool_" if x.type.dtype == "bool" else f"np.{x.type.dtype}"

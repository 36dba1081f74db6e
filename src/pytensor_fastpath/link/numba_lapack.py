"""The routines of `lapack.py` for Numba, as direct calls of named symbols, which can be cached."""

from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import get_cython_function_address, intrinsic

from pytensor_fastpath.compiler.frontend.lapack import ROUTINES

_SCALARS = {"c": numba.int8, "i": numba.int32, "d": numba.float64}


def _routine(name: str, module: str, kinds: str) -> Any:
    symbol = f"fastpath_{name}"
    binding.add_symbol(symbol, get_cython_function_address(f"scipy.linalg.{module}", name))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = cgutils.unpack_tuple(builder, arguments[0])
        given = zip(values, signature.args[0], strict=True)
        info = cgutils.alloca_once_value(builder, cgutils.int32_t(0))

        def pointer(kind: str) -> Any:
            if kind == "s":
                return info
            value, its_type = next(given)
            if kind == "m":
                first = context.make_array(its_type)(context, builder, value).data
                return builder.gep(first, [context.cast(builder, *next(given), numba.intp)])
            scalar = context.cast(builder, value, its_type, _SCALARS[kind])
            return cgutils.alloca_once_value(builder, scalar)

        pointers = [builder.bitcast(pointer(kind), cgutils.voidptr_t) for kind in kinds]
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(kinds))
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, symbol), pointers)
        return builder.load(info, typ=cgutils.int32_t)

    def call(typing_context: Any, *arguments: Any) -> Any:
        return numba.int32(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(call)


PRIMITIVES = {name: _routine(name, *routine) for name, routine in ROUTINES.items()}

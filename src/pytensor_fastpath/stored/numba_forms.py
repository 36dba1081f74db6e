"""`Unpack` for Numba, as one intrinsic: views made by slicing take seconds to compile."""

from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pytensor_fastpath.stored.pools import Unpack


@register_funcify_and_cache_key(Unpack)
def _unpack(op: Unpack, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    types = [numba.types.Array(numba.from_dtype(np.dtype(t.dtype)), t.ndim, "C") for t in op.types]
    result = numba.types.Tuple(types) if len(types) > 1 else types[0]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        places = iter(range(sum(1 + typ.ndim for typ in types)))

        def next_word() -> Any:
            return builder.load(builder.gep(words, [cgutils.intp_t(next(places))]))

        views = []
        for typ in types:
            first, shape = (
                builder.gep(words, [next_word()]),
                [next_word() for _ in range(typ.ndim)],
            )
            strides = [cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(typ.dtype)))]
            for length in reversed(shape):
                strides.insert(0, builder.mul(strides[0], length))
            view = context.make_array(typ)(context, builder)
            # The pool outlives the call, so the views need no reference counts.
            populate_array(
                view, builder.bitcast(first, view.data.type), shape, strides[1:], strides[-1], None
            )
            views.append(view._getvalue())
        return context.make_tuple(builder, result, views) if len(views) > 1 else views[0]

    views_of = intrinsic(lambda _, pool: (result(pool), generate))

    @numba_njit
    def unpack(pool: Any) -> Any:
        return views_of(pool)

    return unpack, sha256(str(types).encode() + Path(__file__).read_bytes()).hexdigest()

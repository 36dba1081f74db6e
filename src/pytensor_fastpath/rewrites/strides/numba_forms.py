"""`StrideGuard` in Numba, which knows layouts as it compiles, so that the check costs nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.extending import overload
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch.basic import (
    numba_funcify_and_cache_key,
    numba_njit,
    register_funcify_and_cache_key,
)
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.math import Dot

from pytensor_fastpath import compat
from pytensor_fastpath.link import numba_dispatch  # whole, as it may still be loading
from pytensor_fastpath.link.kernel_op import digest
from pytensor_fastpath.rewrites.strides.ops import StrideGuard


@register_funcify_and_cache_key(StrideGuard)
def _stride_guard(op: StrideGuard, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    kernel, kernel_key = numba_dispatch.compile_program(op.program(node))
    if not isinstance(op.stock, Dot | BatchedDot):
        return kernel, kernel_key
    stock, stock_key = numba_funcify_and_cache_key(op.stock, node=op.stock_node(node), **kwargs)

    def by_layout(a: Any, b: Any) -> Any:
        raise NotImplementedError("only its overload runs")

    @overload(by_layout)
    def _choose(a: Any, b: Any) -> Any:
        strided = "A" in (a.layout, b.layout)
        # Where stock reads other strides in place, the kernel takes only reversed operands.
        always = compat.NUMBA_COPIES_REVERSED

        def run_stock(a: Any, b: Any) -> Any:
            return stock(a, b)

        def run_either(a: Any, b: Any) -> Any:
            if always or min(a.strides) < 0 or min(b.strides) < 0:
                return kernel(a, b)
            return stock(a, b)

        return run_either if strided else run_stock

    @numba_njit
    def stride_guard(a: Any, b: Any) -> Any:
        return by_layout(a, b)

    return stride_guard, digest(kernel_key, stock_key, Path(__file__).read_text())

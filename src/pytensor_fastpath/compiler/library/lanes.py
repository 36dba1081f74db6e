"""Small matrices side by side: an array's last axis is a vector, with one matrix in each lane."""

from typing import Any

from pytensor_fastpath.compiler.ir.expressions import load, muladd
from pytensor_fastpath.compiler.ir.strided import StridedArray
from pytensor_fastpath.compiler.subset.language import Array, primitive, rolled, simd_range


def gather(stack: Array, first: Any, x: Array) -> None:
    """Fills the lanes from a stack. Those beyond its end repeat its last matrix."""
    rows, columns, lanes = x.shape
    for i in range(rolled(rows)):
        for j in range(rolled(columns)):
            for lane in simd_range(lanes):
                x[i, j, lane] = stack[min(first + lane, stack.shape[0] - 1), i, j]


@primitive
def add_lane_product(tracer: Any, a: StridedArray, b: StridedArray, out: StridedArray) -> None:
    """Adds `a @ b` to `out`, for square and contiguous arrays.

    A row of the result stays in registers while the rows of `b` pass by.
    """
    code, (n, _, lanes) = tracer.code, (x.value for x in out.shape)

    def place(x: StridedArray, i: Any, j: Any) -> tuple[Any, Any]:
        return x.buffer, x.offset + (i * n + j) * lanes

    with code.loop("i", 0, n) as i:
        sums = [code.variable("sum", load(*place(out, i, j), lanes)) for j in range(n)]
        with code.loop("k", 0, n) as k:
            for j, total in enumerate(sums):
                factors = load(*place(a, i, k), lanes), load(*place(b, k, j), lanes)
                code.assign(total, muladd(*factors, total))
        for j, total in enumerate(sums):
            code.store(*place(out, i, j), total)

"""Calls of other programs from a formula, such as BLAS, LAPACK or a loop over pairs."""

from collections.abc import Sequence

from pytensor_fastpath.compiler.ir.expressions import Buffer, Expr, Op, as_expr, axis
from pytensor_fastpath.compiler.ir.lengths import Shape, size_of
from pytensor_fastpath.compiler.ir.strided import StridedArray
from pytensor_fastpath.compiler.ir.traversal import stride, substituted
from pytensor_fastpath.compiler.schedule.arrays import ZERO, Array, innermost
from pytensor_fastpath.compiler.schedule.formula import Definition, Formula, Invocation


def place(shape: Shape, dtype: str) -> StridedArray:
    return StridedArray.dense(Buffer("array", dtype, size_of(shape)), shape)


def _where_it_lies(x: Array) -> StridedArray | None:
    probe = tuple(axis(n, k) for k, n in enumerate(x.shape))
    if not x.is_view or (entry := x.at(probe)).op is not Op.LOAD:
        return None
    strides = [stride(entry.args[0], index) for index in probe]
    if any(step is None for step in strides):
        return None
    [first] = substituted(entry.args, dict.fromkeys(probe, ZERO))
    return StridedArray(entry.payload[0], first, tuple(map(as_expr, x.shape)), tuple(strides))  # type: ignore[arg-type]


def _in_memory(x: Array) -> StridedArray:
    array = _where_it_lies(x) or _where_it_lies(x.stored(is_c_order=True))
    assert array is not None
    return array


def invoked(
    outermost: Formula, program: Expr, arguments: Sequence[Array], results: Sequence[StridedArray]
) -> Formula:
    """Adds a call of the program, and returns the formula that holds the call."""
    formula = innermost(arguments) if arguments else outermost
    task = Invocation(program, [_in_memory(x) for x in arguments], results)
    for x in results:
        formula.definitions[x.buffer] = Definition(lambda: [[task]])
    return formula

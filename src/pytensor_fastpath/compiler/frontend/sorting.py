"""Sorts, as calls of NumPy's routines."""

from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.sort import ArgSortOp, SortOp

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.frontend.indices import grid
from pytensor_fastpath.compiler.frontend.stacks import call_along, numpy_routine
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_at_most, require_supported
from pytensor_fastpath.compiler.ir.integers import static_int
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.library.sorting import argsort_rows, sort_rows
from pytensor_fastpath.compiler.runtime.programs import specialise
from pytensor_fastpath.graphs.patterns import core_op_of


def _is_permutation(x: Variable) -> bool:
    """A scatter inverts it faster than a sort, as in a transposed solve by LU factors."""
    return isinstance(core_op_of(x), compat.linalg_ops("PivotToPermutations"))


@translates(SortOp, ArgSortOp, is_batched=True)
def _sort(node: Apply, op: Any, x: Value, *given_axis: Value) -> Value:
    """PyTensor 2.38 passes the axis as an input."""
    is_single = all(axis.size == 1 for axis in given_axis)
    axis: Any = static_int(given_axis[0]) if given_axis and is_single else getattr(op, "axis", None)
    require_supported(isinstance(axis, int), "an axis is unknown")
    core_ndim = len(node.op.inputs_sig[0]) if op is not node.op else x.ndim
    require_at_most(max(-axis, axis + 1), core_ndim)
    if isinstance(op, ArgSortOp) and core_ndim == 1 and _is_permutation(node.inputs[0]):
        places = v.arange(x.shape[-1])
        return v.scatter(v.zeros(x.shape, "int64"), [*grid(x.shape)[:-1], x], places, None)
    name, kernel = ("argsort", argsort_rows) if isinstance(op, ArgSortOp) else ("sort", sort_rows)
    routine = numpy_routine(
        f"stable_{name}" if op.kind in ("stable", "mergesort") else name, x.dtype
    )
    axis = x.ndim - core_ndim + axis % core_ndim
    return call_along(specialise(kernel, routine=routine), x, axis, node.outputs[0].dtype)

"""Sorts, as calls of NumPy's routines."""

from typing import Any

from pytensor.graph.basic import Apply
from pytensor.tensor.sort import ArgSortOp, SortOp

from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.frontend.stacks import call_along, numpy_routine
from pytensor_fastpath.compiler.ir.guards import require_at_most, require_supported
from pytensor_fastpath.compiler.ir.integers import static_int
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.library.sorting import argsort_rows, sort_rows
from pytensor_fastpath.compiler.runtime.programs import specialise


@translates(SortOp, ArgSortOp, is_batched=True)
def _sort(node: Apply, op: Any, x: Value, *given_axis: Value) -> Value:
    """PyTensor 2.38 passes the axis as an input."""
    is_single = all(axis.size == 1 for axis in given_axis)
    axis = static_int(given_axis[0]) if given_axis and is_single else getattr(op, "axis", None)
    require_supported(isinstance(axis, int), "an axis is unknown")
    core_ndim = len(node.op.inputs_sig[0]) if op is not node.op else x.ndim
    require_at_most(max(-axis, axis + 1), core_ndim)
    name, kernel = ("argsort", argsort_rows) if isinstance(op, ArgSortOp) else ("sort", sort_rows)
    routine = numpy_routine(
        f"stable_{name}" if op.kind in ("stable", "mergesort") else name, x.dtype
    )
    axis = x.ndim - core_ndim + axis % core_ndim
    return call_along(specialise(kernel, routine=routine), x, axis, node.outputs[0].dtype)

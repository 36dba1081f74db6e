"""Products get a stride check wherever stock is slow or wrong on an operand they may receive."""

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.blas import BatchedDot, Dot22, Dot22Scalar, Gemm, Gemv
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import scalar_value
from pytensor_fastpath.graphs.walks import Walk, each
from pytensor_fastpath.rewrites.framework.remarks import Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, rule
from pytensor_fastpath.rewrites.strides.ops import StrideGuard

# For each Op, the positions of the two inputs that BLAS multiplies.
_OPERANDS = {
    **dict.fromkeys((Gemv, Gemm, *compat.C_GER), (2, 3)),
    **dict.fromkeys((Dot, Dot22, Dot22Scalar, BatchedDot), (0, 1)),
}
# These Ops are fast on negative strides, but wrong on zero ones.
_TAKE_REVERSED = (compat.CGemv, *compat.C_GER)


@rule("strides", tracks=list(_OPERANDS), stages=[Stage.AFTER_INPLACE])
def guard_strides(node: Apply, context: Context) -> Outcome:
    """a[::-1] @ b -> (a @ b)[::-1], and likewise on any axis, decided by the strides at run time"""
    if not _stock_is_slow(node, context.backend):
        return None
    if node.outputs[0].dtype not in FLOATS or any(
        x.dtype != node.outputs[0].dtype for x in node.inputs if x.ndim
    ):
        return None
    places = next(places for cls, places in _OPERANDS.items() if isinstance(node.op, cls))
    operands, takes_reversed = [node.inputs[n] for n in places], isinstance(node.op, _TAKE_REVERSED)
    if not any(context.walked(_may_have_bad_strides, x, takes_reversed) for x in operands):
        return None
    layout = "broadcast" if takes_reversed else "reversed or strided"
    outputs = StrideGuard(node.op).make_node(*node.inputs).outputs
    return Fired(outputs, f"a matrix product takes {layout} arrays without a detour", operands)


def _stock_is_slow(node: Apply, backend: Backend | None) -> bool:
    if backend is not Backend.NUMBA:
        return backend is Backend.C
    if compat.NUMBA_COPIES_REVERSED:
        return True
    # Newer PyTensor is only a sixth slower, and only on batches. So only the function's inputs are
    # guarded: a gradient's transposed operand would cost a compile without ever being reversed.
    return isinstance(node.op, BatchedDot) and all(x.owner is None for x in node.inputs)


def _may_have_bad_strides(x: Variable, takes_reversed: bool) -> Walk[bool]:
    """Follow views and in-place results back to whatever decides the strides."""
    if isinstance(x, Constant):
        steps = [step for step, n in zip(x.data.strides, x.data.shape, strict=True) if n > 1]
        return any(step == 0 or (step < 0 and not takes_reversed) for step in steps)
    if (node := x.owner) is None:
        return True
    if isinstance(node.op, Subtensor) and not takes_reversed:
        steps = [getattr(index, "step", None) for index in compat.indices_of(node)]
        if any(step is not None and scalar_value(step) != 1 for step in steps):
            return True
    aliased = [*node.op.view_map.get(x.index, ()), *node.op.destroy_map.get(x.index, ())]
    sources = [node.inputs[n] for n in aliased if getattr(node.inputs[n], "ndim", 0)]
    return any((yield from each(sources, takes_reversed)))


RULES = [guard_strides]

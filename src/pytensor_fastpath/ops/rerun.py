"""The Op that computes a result again, by a safer formula, where a faster one has overflowed."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable

from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.frontend.graph_programs import GraphProgram
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.runtime.programs import specialise
from pytensor_fastpath.compiler.subset.language import (
    Array,
    result,
    run_program,
)
from pytensor_fastpath.link.graph_op import TranslatedOp


class RerunUnlessFinite(TranslatedOp):
    """Inputs: the fast formula's result, and then the inputs of the safe formula.

    The safe formula is compiled and run only if an entry of the fast one is not finite.
    """

    def __init__(self, safe: Subgraph) -> None:
        self.safe = safe

    def __getstate__(self) -> dict[str, Any]:
        return {"safe": self.safe}

    def make_node(self, fast: Variable, *operands: Variable) -> Apply:
        return Apply(self, [fast, *operands], [fast.type()])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [shapes[0]]

    @cached_property
    def safe_program(self) -> GraphProgram:
        return GraphProgram(self.safe, self.safe.signature)

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        fast, *operands = inputs
        safe = fast if np.isfinite(fast).all() else self.safe.interpreter()(*operands)[0]
        outputs[0][0] = mended(np, fast, safe)


def mended(xp: Any, fast: Any, safe: Any) -> Any:
    """Takes `safe` where `fast` is not finite, but never a NaN, which says less than infinity."""
    return xp.where(xp.isfinite(fast) | xp.isnan(safe), fast, safe)


def rerun_unless_finite(fast: Variable, safe: Variable, operands: Sequence[Variable]) -> Variable:
    """`fast`, mended where it overflows by `safe`: the same array from `operands` and constants."""
    inputs = [x for x in dict.fromkeys(operands) if not isinstance(x, Constant)]
    return RerunUnlessFinite(Subgraph.between(inputs, [safe]))(fast, *inputs)


def _kernel(program: Array, is_finite: Array, fast: Array, *operands: Array) -> None:
    """The safe formula's result, which is left unwritten if the fast one is finite."""
    out = result(0, fast.shape)
    if not (is_finite.item() or run_program(program.item(), operands, (out,))):
        raise MemoryError("a kernel could not allocate its memory")


@translates(RerunUnlessFinite)
def _rerun(node: Apply, op: RerunUnlessFinite, fast: v.Value, *operands: v.Value) -> v.Value:
    address = v.constant(op.safe_program.address, "int64")
    is_finite = v.compare("lt", v.elementwise("abs", fast), np.inf)
    arguments = address, v.all_true(is_finite), fast, *operands
    [safe] = v.call(specialise(_kernel), arguments, [(fast.shape, fast.dtype)])
    keeps_fast = v.elementwise("or", is_finite, v.compare("neq", safe, safe))
    return v.select(keeps_fast, fast, safe)

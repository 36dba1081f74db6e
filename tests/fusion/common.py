"""Fuses a graph and interprets the rest of it, so that only the kernels are compiled."""

import numpy as np
from pytensor.graph.fg import FunctionGraph

from pytensor_fastpath.rewrites.framework.passes import RulePass
from pytensor_fastpath.rewrites.framework.rule import Stage
from pytensor_fastpath.rewrites.fusion.ops import FusedLoops
from pytensor_fastpath.rewrites.fusion.regions import Partition
from pytensor_fastpath.rewrites.fusion.rules import RULES
from tests.helpers import assert_same, literal


def fused(inputs, outputs):
    fgraph = FunctionGraph(inputs, outputs, copy_inputs=False)
    RulePass(Stage.FUSION, RULES, ["numba"]).rewrite(fgraph)
    return literal(inputs, fgraph.outputs)


def left_to_stock(fn):
    """The names of the Ops outside the kernels."""
    ops = (node.op for node in fn.maker.fgraph.apply_nodes)
    return {type(op).__name__ for op in ops if not isinstance(op, FusedLoops)} - {"DeepCopyOp"}


def kernels(fn):
    return [node for node in fn.maker.fgraph.toposort() if isinstance(node.op, FusedLoops)]


def refusals(inputs, outputs):
    return " ".join(Partition(FunctionGraph(inputs, outputs)).refusals.values())


def check_fused(values, outputs, rtol=None, stock=()):
    """Compares with the literal graph. All but the Ops that `stock` names must be in kernels."""
    inputs, arrays = list(values), list(values.values())
    before = [np.copy(array) for array in arrays]
    fn = fused(inputs, outputs)
    assert left_to_stock(fn) == set(stock), refusals(inputs, outputs)
    got = fn(*arrays)
    np.testing.assert_equal(arrays, before)
    with np.errstate(all="ignore"):
        assert_same(got, literal(inputs, outputs)(*arrays), rtol)
    return fn


def check_native(values, outputs, rtol=None):
    """As `check_fused`, and no kernel may have left the call to PyTensor."""
    fn = check_fused(values, outputs, rtol)
    for node in kernels(fn):
        assert any(not version.refuses for version in node.op.program(node).versions.values())
    return fn

"""The ways to run foreign nodes apart from their graph: in Python, in C or through Numba."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from itertools import pairwise
from math import inf, prod
from typing import Any

from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.features import Feature
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.link.c.op import COp
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.random.op import RandomVariable

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.foreign import clocks
from pytensor_fastpath.graphs.patterns import is_from_pytensor

CellsByVariable = Mapping[Variable, list[Any]]

# The most entries of an Elemwise, or members of a Blockwise, that Python may loop over.
_MOST_PYTHON_STEPS = 16
_NUMBA_FORMS = "pytensor.link.numba.dispatch"


def _unwrapped(node: Apply) -> Apply:
    """The node without the wrapper Op that tells Numba the shapes of its results."""
    if not isinstance(node.op, compat.WITH_CORE_SHAPE):
        return node
    [inner] = node.op.fgraph.apply_nodes
    outer = dict(zip(node.op.fgraph.inputs, node.inputs, strict=True))
    return Apply(
        inner.op, [outer.get(x, x) for x in inner.inputs], [x.type() for x in node.outputs]
    )


def core_op(node: Apply) -> Op:
    return getattr(op := _unwrapped(node).op, "core_op", op)


def is_stock(op: Op) -> bool:
    """`wrap_py` makes an Op of PyTensor's class, but it runs a user's function."""
    return is_from_pytensor(op) and not isinstance(op, FromFunctionOp)


def _is_short(shape: Sequence[int | None]) -> bool:
    return prod(n or inf for n in shape) <= _MOST_PYTHON_STEPS


def has_numba_form(node: Apply) -> bool:
    """For a stock Op this imports Numba's forms. Whoever registers another has imported them."""
    op = core_op(node)
    if not (is_stock(op) or isinstance(op, HasInnerGraph) or _NUMBA_FORMS in sys.modules):
        return False
    forms = import_module(f"{_NUMBA_FORMS}.basic")
    tables = forms.numba_funcify, forms.numba_funcify_and_cache_key
    return any(table.dispatch(type(op)) is not table.dispatch(object) for table in tables)


def is_draw(node: Apply) -> bool:
    return isinstance(core_op(node), RandomVariable)


def may_gain_from_compiling(node: Apply) -> bool:
    return is_stock(core_op(node)) or is_slow_in_python(node)


def is_slow_in_python(node: Apply) -> bool:
    """Whether running the node in Python may waste more than some microseconds a call."""
    op, core = (node := _unwrapped(node)).op, core_op(node)
    if isinstance(op, RandomVariable | compat.IfElse):
        return False
    if isinstance(core, HasInnerGraph | compat.IfElse):
        return True
    if isinstance(op, Elemwise | CAReduce):
        is_ufunc = getattr(op.scalar_op, "nfunc_spec", None) is not None
        is_cheap = not isinstance(op.scalar_op, HasInnerGraph)
        return not (is_ufunc or (is_cheap and all(_is_short(x.type.shape) for x in node.inputs)))
    is_loop = isinstance(op, Blockwise) and not (
        op.gufunc_spec or getattr(core, "gufunc_spec", None)
    )
    if is_loop and not _is_short(node.outputs[0].type.shape[: op.batch_ndim(node)]):
        return True
    # Someone who has given their Op a compiled form may not have made its `perform` quick.
    is_compiled = not is_stock(core) and (isinstance(core, COp) or has_numba_form(node))
    return is_compiled or type(core).perform is Op.perform


def inputs_of(nodes: Sequence[Apply]) -> list[Variable]:
    """What the nodes read, other than constants and each other's results."""
    made = {x for node in nodes for x in node.outputs}
    read = dict.fromkeys(x for node in nodes for x in node.inputs)
    return [x for x in read if x not in made and not isinstance(x, Constant)]


def stock_thunk(node: Apply, cells: CellsByVariable, may_use_c: bool) -> Callable[[], Any]:
    """Runs the node on the cells of its variables. A constant needs no cell."""
    copy = _unwrapped(node).clone()  # as an Op may leave a local function in a node's tag
    storage = {x: cells.get(x) or [x.data] for x in copy.inputs}
    storage |= zip(copy.outputs, map(cells.__getitem__, node.outputs), strict=True)
    computed = {x: [True] for x in storage}
    return copy.op.make_thunk(copy, storage, computed, [], impl=None if may_use_c else "py")


class _InOrder(Feature):
    """Keeps a graph's nodes in a given order, on which those that work in place rely."""

    def __init__(self, nodes: Sequence[Apply]) -> None:
        self.nodes = nodes

    def orderings(self, fgraph: FunctionGraph) -> dict[Apply, list[Apply]]:
        present = (node for node in self.nodes if node in fgraph.apply_nodes)
        return {later: [earlier] for earlier, later in pairwise(present)}


def numba_function(nodes: Sequence[Apply], outputs: Sequence[Variable]) -> Callable[..., Any]:
    """Stock's Numba code for these nodes alone. It takes their `inputs_of`, and gives a tuple."""
    clocks.list_untimed(nodes)
    copies = {x: x.type() for x in inputs_of(nodes)}
    inputs, order = list(copies.values()), []
    for node in nodes:
        operands = [copies.get(x, x) for x in node.inputs]
        order.append(Apply(node.op, operands, [x.type() for x in node.outputs]))
        copies |= zip(node.outputs, order[-1].outputs, strict=True)
    fgraph = FunctionGraph(inputs, [copies[x] for x in outputs], [_InOrder(order)], clone=False)
    linker = import_module("pytensor.link.numba.linker").NumbaLinker()
    return linker.jit_compile(linker.fgraph_convert(fgraph))

"""Keeps a small data set's values and number of rows out of a graph, so that refits share it.

No rule sees the data, which is an argument. That costs a few microseconds a step at most, where
rewriting the graph for each data set costs tenths of a second.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.exceptions import ShapeError

from pytensor_fastpath.compat import CompatibleOp
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.graphs.patterns import core_op_of
from pytensor_fastpath.rewrites.data import costs
from pytensor_fastpath.rewrites.data.fixing import Fixed, rebuilt_on
from pytensor_fastpath.rewrites.data.hoisting import hoisting_remark, is_cheap
from pytensor_fastpath.rewrites.framework import remarks

# The compiler gives each shorter length its own code in any case.
_LEAST_OPEN_LENGTH = 48
# The Ops of these modules take time in proportion to their arrays, and rules gain little on them.
_PLAIN_MODULES = {
    *(f"pytensor.tensor.{x}" for x in ("basic", "elemwise", "math", "shape", "subtensor")),
    *("pytensor.tensor.special", "pytensor.tensor.reshape", "pytensor.tensor.type_other"),
    *("pytensor.compile.ops", "pytensor.raise_op", "pymc.logprob.utils"),
}


def is_stand_in(x: Variable) -> bool:
    return hasattr(x.tag, "fastpath_is_fixed")


def _stand_in(x: Variable, fixed: Fixed, rows: set[int]) -> Variable:
    value = fixed.value
    if fixed.is_length and int(value) not in rows:
        return pt.constant(value)
    shape = [None if axis == 0 and n in rows else n for axis, n in enumerate(value.shape)]
    stand_in = pytensor.shared(value, x.name, borrow=True, shape=tuple(shape))
    stand_in.tag.fastpath_is_fixed = True
    return stand_in


def _may_shrink(arrays: Sequence[Any]) -> bool:
    """Whether rules would gain much: the rows may repeat, or a matrix is mostly zeros."""
    long = [x for x in arrays if x.ndim and len(x) >= costs.FEW_ROWS]
    columns = (column for x in long for column in x.reshape(len(x), -1).T)
    repeats = bool(long) and not any(2 * len(np.unique(x)) > len(x) for x in columns)
    return repeats or any(x.ndim > 1 and 2 * np.count_nonzero(x) < x.size for x in arrays)


def _is_plain(outputs: Sequence[Variable], most_rows: int) -> bool:
    dependent: set[Variable] = set()
    for node in toposort(outputs):
        if any(x in dependent or is_stand_in(x) for x in node.inputs):
            dependent.update(node.outputs)
            if type(core_op_of(node.outputs[0])).__module__ not in _PLAIN_MODULES:
                return False
    shapes = (getattr(x.type, "shape", ()) for x in dependent)
    sizes = (prod(most_rows if n is None else n for n in shape) for shape in shapes)
    return all(size <= costs.MOST_OPEN_ENTRIES for size in sizes)


def with_open_rows(
    outputs: Sequence[Variable], data: Mapping[Variable, Fixed]
) -> list[Variable] | None:
    """The outputs on stand-ins for the data. None where it pays to fix the data's values."""
    variables = list(ancestors(outputs))
    used = {x: data[x] for x in variables if x in data}
    arrays = [fixed.value for fixed in used.values() if not fixed.is_length]
    constants = (x.data for x in variables if isinstance(x, Constant))
    if (
        not arrays
        or not all(type(x.type) is pt.TensorType for x in used)
        or any(x.size > costs.MOST_OPEN_ENTRIES for x in arrays)
        or any(np.size(x) >= _LEAST_OPEN_LENGTH for x in constants)  # another fit has others
    ):
        return None
    rows = {len(x) for x in arrays if x.ndim and len(x) >= _LEAST_OPEN_LENGTH}
    if max(rows, default=0) > costs.MOST_OPEN_ROWS or _may_shrink(arrays):
        return None
    rows -= {n for x in variables for n in getattr(x.type, "shape", ())}  # as of a parameter
    new = rebuilt_on(outputs, {x: _stand_in(x, fixed, rows) for x, fixed in used.items()})
    most_rows = max(rows, default=_LEAST_OPEN_LENGTH)
    return new if new is not None and _is_plain(new, most_rows) else None


class DataFormula(CompatibleOp):
    """A formula of fixed data, until `compute_derived` puts its value in its place."""

    view_map = {0: [0]}  # noqa: RUF012 (so that nothing overwrites the result)

    def __init__(self, formula: Subgraph) -> None:
        self.formula = formula

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [self.formula.output_types[0]()])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        raise ShapeError("the shapes are read from the results")

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        values = [*inputs, *(data for _, data in self.formula.constants)]
        types = [*self.formula.inputs, *(type_ for type_, _ in self.formula.constants)]
        for op, operands, made in self.formula.steps:
            step = Apply(op, [types[n]() for n in operands], [type_() for type_ in made])
            op.perform(step, [values[n] for n in operands], [cell := [None]])
            values.append(np.asarray(cell[0], made[0].dtype))
            types += made
        outputs[0][0] = values[self.formula.outputs[0]]


class SetAside(GraphRewriter):
    """Takes the dear formulas of stand-ins, such as a count's factorial, out of the final graph."""

    def apply(self, fgraph: FunctionGraph) -> None:
        is_dear = dict.fromkeys(filter(is_stand_in, fgraph.inputs), False)
        for node in fgraph.toposort() if is_dear else ():
            x, varying = node.outputs[0], [y for y in node.inputs if not isinstance(y, Constant)]
            is_formula = type(node.op) in (Elemwise, DimShuffle) or isinstance(node.op, CAReduce)
            if is_formula and len(node.outputs) == 1 and varying and {*varying} <= is_dear.keys():
                is_function = isinstance(node.op, Elemwise) and not is_cheap(node)
                is_dear[x] = is_function or any(is_dear[y] for y in varying)
        replacements = []
        for x in (x for x, state in is_dear.items() if state and x.dtype.startswith("float")):
            if any(not c.outputs or c.outputs[0] not in is_dear for c, _ in fgraph.clients[x]):
                inputs = list(filter(is_stand_in, ancestors([x])))
                replacements.append((x, DataFormula(Subgraph.between(inputs, [x]))(*inputs)))
        if replacements and fgraph in remarks.BY_GRAPH:
            results = [x for x, _ in replacements]
            remarks.BY_GRAPH[fgraph].remarks.append(hoisting_remark(results, None))
        fgraph.replace_all(replacements[::-1], reason="fastpath_hoist_data")


def compute_derived(fgraph: FunctionGraph) -> None:
    for node in [node for node in fgraph.apply_nodes if isinstance(node.op, DataFormula)]:
        if all(isinstance(x, SharedVariable) for x in node.inputs):
            values, [x] = [x.get_value(borrow=True) for x in node.inputs], node.outputs
            # After an error the node stays, and so the function raises that when it is called.
            with suppress(ValueError), np.errstate(all="ignore"):
                node.op.perform(node, values, [cell := [None]])
                fgraph.replace(x, pt.TensorConstant(x.type, cell[0]), reason="fastpath_hoist_data")

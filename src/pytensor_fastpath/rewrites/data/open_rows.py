"""Keeps a small data set's values and number of rows out of a graph, so that refits share it.

No rule sees the data, which is an argument. That costs a step nothing at a few hundred rows, and
up to 4 ns a row beyond. Rewriting the graph for each data set costs tenths of a second.
"""

from collections.abc import Iterable, Mapping, Sequence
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
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.scalar import Switch
from pytensor.tensor.basic import Alloc, Nonzero
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.math import Dot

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
        return x if isinstance(x, Constant) else pt.constant(value)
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


def _gains_from_fixed_data(node: Apply, varying: set[Variable]) -> bool:
    """`varying` holds the variables that depend on the parameters."""
    op, inputs = core_op_of(node.outputs[0]), node.inputs
    if type(op).__module__ not in _PLAIN_MODULES:
        return True
    if isinstance(op, Elemwise):  # the data may rule out one of two formulas, as in censoring
        is_switch = isinstance(op.scalar_op, Switch)
        return is_switch and [x in varying for x in inputs] == [False, True, True]
    if isinstance(op, Dot):  # a product of two matrices is scheduled by its lengths
        return node.outputs[0].type.broadcastable[-2:] == (False, False)
    is_indexing = type(op).__module__ == "pytensor.tensor.subtensor"
    has_mask = is_indexing and any(getattr(x, "dtype", None) == "bool" for x in inputs[1:])
    return has_mask or isinstance(op, Nonzero)


def _is_plain(outputs: Sequence[Variable], most_rows: int) -> bool:
    dependent: set[Variable] = set()
    roots = (x for x in graph_inputs(outputs) if not isinstance(x, Constant))
    varying = {x for x in roots if not is_stand_in(x)}
    for node in toposort(outputs):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        if any(x in dependent or is_stand_in(x) for x in node.inputs):
            dependent.update(node.outputs)
            if _gains_from_fixed_data(node, varying):
                return False
    shapes = (getattr(x.type, "shape", ()) for x in dependent)
    sizes = (prod(most_rows if n is None else n for n in shape) for shape in shapes)
    return all(size <= costs.MOST_OPEN_ENTRIES for size in sizes)


def _data_in_constants(nodes: Sequence[Apply]) -> dict[Variable, Fixed] | None:
    """The arrays that a model was given as they are, and the lengths that were read from them.

    None if one is large without being a table of rows, as rules may find a structure in it.
    """
    found, others = {}, set()
    for node in nodes:
        for x in (x for x in node.inputs if isinstance(x, Constant)):
            if np.size(x.data) >= _LEAST_OPEN_LENGTH:
                is_table = isinstance(x, pt.TensorConstant) and x.data[0].size < _LEAST_OPEN_LENGTH
                if not is_table:
                    return None
                if x.unique_value is None:  # else stock simplifies the formulas that read it
                    found[x] = Fixed(x.data, is_length=False)
            elif isinstance(node.op, Alloc) and x is not node.inputs[0]:
                found[x] = Fixed(x.data, is_length=True)
            else:
                others.add(x)
    return {x: fixed for x, fixed in found.items() if x not in others}


def _static_lengths(nodes: Sequence[Apply], data: Iterable[Variable]) -> set[int]:
    """The lengths that types hold whatever the data is, such as those of the parameters."""
    dependent, lengths = set(data), set[int]()
    for node in nodes:
        if not dependent.isdisjoint(node.inputs):
            dependent.update(node.outputs)
        others = (x for x in node.inputs if x not in dependent)
        lengths.update(n for x in others for n in getattr(x.type, "shape", ()))
    return lengths


def most_open_rows(iterations: int | None) -> int:
    """How many rows may stay out of the graph of a run, given the iterations of all its chains."""
    affordable = costs.MOST_OPEN_VISITS // max(iterations or costs.MOST_OPEN_VISITS, 1)
    return min(max(affordable, costs.FEW_ROWS - 1), costs.MOST_OPEN_ROWS)


def with_open_rows(
    outputs: Sequence[Variable], data: Mapping[Variable, Fixed], most_rows: int
) -> list[Variable] | None:
    """The outputs on stand-ins for the data. None where it pays to fix the data's values."""
    nodes = list(toposort(outputs))
    if (used := _data_in_constants(nodes)) is None:
        return None
    used |= {x: data[x] for node in nodes for x in node.inputs if x in data}
    arrays = [fixed.value for fixed in used.values() if not fixed.is_length]
    if (
        not arrays
        or not all(type(x.type) is pt.TensorType for x in used)
        or any(x.size > costs.MOST_OPEN_ENTRIES for x in arrays)
    ):
        return None
    rows = {len(x) for x in arrays if x.ndim and len(x) >= _LEAST_OPEN_LENGTH}
    if max(rows, default=0) > most_rows or _may_shrink(arrays):
        return None
    rows -= _static_lengths(nodes, used)
    new = rebuilt_on(outputs, {x: _stand_in(x, fixed, rows) for x, fixed in used.items()})
    longest = max(rows, default=_LEAST_OPEN_LENGTH)
    return new if new is not None and _is_plain(new, longest) else None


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

"""The shapes and values in a graph that no parameter can change."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.shape import Shape, Shape_i
from scipy import sparse

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import wrapped_function


class Unknown(Exception):
    """The answer may change with a parameter, or cannot be found."""


def is_stock(op: Any) -> bool:
    op = getattr(op, "core_op", op)
    return type(op).__module__.startswith(("pytensor.", "pymc.")) and not wrapped_function(op)


def _is_equal(a: Any, b: Any) -> bool:
    if sparse.issparse(a):
        return bool(a.shape == b.shape and (a != b).nnz == 0)
    return bool(np.array_equal(a, b) or np.array_equal(a, b, equal_nan=True))


class Known:
    """Evaluates on demand, and remembers what it has read of the shared variables."""

    def __init__(self, shapes: Mapping[Variable, tuple[int, ...]]) -> None:
        self._shapes: dict[Variable, tuple[int, ...] | None] = dict(shapes)
        self._values: dict[Variable, Any] = {}
        self._read_shapes: list[Any] = []
        self._read_values: list[Any] = []

    def still_holds(self) -> bool:
        """Whether the data is as it was in every respect that an answer has relied on."""
        return all(
            np.shape(x.get_value(borrow=True)) == self._shapes[x] for x in self._read_shapes
        ) and all(_is_equal(x.get_value(borrow=True), self._values[x]) for x in self._read_values)

    def size(self, x: Variable) -> int:
        return prod(self.shape(x))

    def shape(self, x: Variable) -> tuple[int, ...]:
        if x not in self._shapes:
            # This stays if the search fails, and ends one in which an Op asks for its own shape.
            self._shapes[x] = None
            self._shapes[x] = tuple(map(int, self._find_shape(x)))
        if (shape := self._shapes[x]) is None:
            raise Unknown
        return shape

    def value(self, x: Variable) -> Any:
        if x not in self._values:
            self._values[x] = self._find_value(x)
        return self._values[x]

    def _find_shape(self, x: Any) -> Any:
        if None not in (shape := getattr(x.type, "shape", ())):
            return shape
        if isinstance(x, SharedVariable):
            self._read_shapes.append(x)
            return np.shape(x.get_value(borrow=True))
        if (node := x.owner) is None:
            return self.value(x).shape
        shapes = [self.shape(y) for y in node.inputs]
        if isinstance(node.op, Elemwise):
            return np.broadcast_shapes(*shapes)
        lengths = [tuple(pt.constant(n, dtype="int64") for n in shape) for shape in shapes]
        try:
            inferred = compat.inferred_shapes(node, lengths)[x.index]
        except (AttributeError, NotImplementedError, ShapeError):
            return self.value(x).shape
        if inferred is None or any(n is None for n in inferred):
            raise Unknown
        return [self.value(pt.as_tensor(n)) for n in inferred]

    def _find_value(self, x: Any) -> Any:
        if isinstance(x, Constant):
            return x.data
        if isinstance(x, SharedVariable):
            self._read_values.append(x)
            return x.get_value()
        node: Apply = x.owner
        if node is None or not is_stock(node.op) or isinstance(node.op, HasInnerGraph):
            raise Unknown
        if isinstance(node.op, Shape | Shape_i):
            shape = np.array(self.shape(node.inputs[0]), "int64")
            return shape if isinstance(node.op, Shape) else np.asarray(shape[node.op.i])
        return performed(node, [self.value(y) for y in node.inputs])[x.index]


def performed(node: Apply, arguments: list[Any]) -> list[Any]:
    cells: list[list[Any]] = [[None] for _ in node.outputs]
    # An elementwise Op keeps what it has prepared on the node, which must still pickle.
    node.op.perform(node.clone(), arguments, cells)
    return [cell[0] for cell in cells]

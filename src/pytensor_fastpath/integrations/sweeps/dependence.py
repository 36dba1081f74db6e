"""Which of the swept entries each element of a variable may depend on.

The answer is a boolean sparse matrix, with a row for each element in C order and a column for each
entry. It may say too much, never too little: an Op without a rule here depends on every entry.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from math import prod
from operator import add
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import Subtensor
from scipy import sparse

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import substitute
from pytensor_fastpath.integrations.sweeps.known import Known, Unknown, performed

Array = np.ndarray[Any, Any]
Matrix = Any  # SciPy's `csr_array` of booleans

GATHERS = (Subtensor, *compat.INDEX_READS)
# The first input's elements come out in the same order.
SAME_ELEMENTS = (Reshape, SpecifyShape, ViewOp, ScalarFromTensor, TensorFromScalar)
# This bounds the memory of one answer, at five bytes for each pair of an element and an entry.
MOST_PAIRS = 2**24


def is_product(node: Apply) -> bool:
    """Whether it multiplies two dense matrices, with no batch."""
    is_dot = isinstance(getattr(node.op, "core_op", node.op), Dot)
    return is_dot and all(x.ndim == 2 for x in node.inputs)


def widths(matrix: Matrix) -> Array:
    """How many entries each element depends on."""
    return np.diff(matrix.indptr)


def _places(shape: Sequence[int]) -> Array:
    return np.arange(prod(shape)).reshape(shape)


def _taken(matrix: Matrix, places: Array) -> Matrix:
    if widths(matrix)[places].sum() > MOST_PAIRS:
        raise Unknown
    return matrix[places.ravel()]


def _merged(matrix: Matrix, sources: Array, targets: Array, size: int) -> Matrix:
    """Each of `size` elements depends on all that its sources do."""
    sources, targets = (x.ravel() for x in np.broadcast_arrays(sources, targets))
    if widths(matrix)[sources].sum() > MOST_PAIRS:
        raise Unknown
    links = np.ones(len(sources), bool), (targets, sources)
    return sparse.csr_array(links, (size, matrix.shape[0])) @ matrix


def _stretched(matrix: Matrix, shape: Sequence[int], to: Sequence[int]) -> Matrix:
    is_same = prod(shape) == prod(to)
    return matrix if is_same else _taken(matrix, np.broadcast_to(_places(shape), to))


def _reduced(matrix: Matrix, shape: Sequence[int], axes: Any) -> tuple[Matrix, list[int]]:
    """The dependence of a reduction along some axes, and its shape if it keeps them."""
    kept = [1 if axes is None or axis in axes else n for axis, n in enumerate(shape)]
    return _merged(matrix, _places(shape), _places(kept), prod(kept)), kept


def _union(matrices: Sequence[Matrix]) -> Matrix:
    return reduce(add, {id(x): x for x in matrices}.values())


class Dependence:
    def __init__(self, entries: Variable, known: Known) -> None:
        self.known, self.count = known, known.size(entries)
        # None stands for every entry, and for a shape that may change. Unaffected ones are absent.
        self._matrices: dict[Variable, Matrix] = {
            entries: sparse.csr_array(sparse.identity(self.count, bool, "csr"))
        }
        self._seen: set[Variable] = set()
        # A zero in a constant matrix hides these operands only while they are finite.
        self.taken_as_finite: list[Variable] = []

    def reaches(self, x: Variable) -> bool:
        if x not in self._seen:
            for node in toposort([x], blockers=self._seen):
                self._visit(node)
                self._seen.update(node.outputs)
        return x in self._matrices

    def of(self, x: Variable) -> Matrix | None:
        return self._matrices[x] if self.reaches(x) else self._nothing(x)

    def is_entrywise(self, x: Variable) -> bool:
        """Whether no element depends on two entries."""
        return (matrix := self.of(x)) is not None and bool((widths(matrix) <= 1).all())

    def _nothing(self, x: Variable) -> Matrix:
        return sparse.csr_array((self.known.size(x), self.count), dtype=bool)

    def _visit(self, node: Apply) -> None:
        if not (affected := [x for x in node.inputs if x in self._matrices]):
            return
        matrices = [None] * len(node.outputs)
        with suppress(Unknown):
            if isinstance(node.op, Shape | Shape_i):
                self.known.shape(affected[0])
                return
            if all(self._matrices[x] is not None for x in affected):
                matrices = [self._rule(node, x) for x in node.outputs]
        self._matrices.update(zip(node.outputs, matrices, strict=True))

    def _rule(self, node: Apply, result: Variable) -> Matrix:
        op, first, shape_of = node.op, node.inputs[0], self.known.shape
        affected = [x for x in node.inputs if x in self._matrices]
        if isinstance(op, OpFromGraph):
            inputs, outputs = compat.fresh_body(op)
            [inlined] = substitute(
                [outputs[result.index]], dict(zip(inputs, node.inputs, strict=True))
            )
            return self.of(inlined)
        shape = shape_of(result)
        if isinstance(op, Elemwise | ScalarOp):
            return _union([_stretched(self.of(x), shape_of(x), shape) for x in affected])
        if isinstance(op, GATHERS):
            return self._gathered(node)
        if is_product(node) or hasattr(first.type, "format"):
            return self._multiplied(node)
        if isinstance(op, Scan):
            return self._mapped(node, result)
        if isinstance(op, Blockwise):
            return _union([self._batched(x, op.batch_ndim(node), shape) for x in affected])
        if isinstance(op, MakeVector):
            return sparse.vstack([self.of(x) for x in node.inputs], "csr")
        if isinstance(op, Join) and (join := compat.join_parts(node))[0] is not None:
            starts = np.cumsum([0, *map(self.known.size, join[1])])
            places = [start + _places(shape_of(x)) for start, x in zip(starts, join[1])]  # noqa: B905
            stacked = sparse.vstack([self.of(x) for x in join[1]], "csr")
            return _taken(stacked, np.concatenate(places, join[0]))
        if isinstance(op, (*compat.INDEX_WRITES, *compat.LABEL_WRITES)):
            targets = _places(shape)[tuple(map(self._fixed, compat.indices_of(node)))]
            sources = _places(shape_of(node.inputs[1]))
            return self.of(first) + _merged(self.of(node.inputs[1]), sources, targets, prod(shape))
        if affected != [first] or first in node.inputs[1:]:
            raise Unknown
        if isinstance(op, (*SAME_ELEMENTS, CheckAndRaise)):
            return self.of(first)
        if isinstance(op, Alloc):
            return _stretched(self.of(first), shape_of(first), shape)
        if isinstance(op, DimShuffle):
            return _taken(self.of(first), performed(node, [_places(shape_of(first))])[0])
        if isinstance(op, (CAReduce, Argmax, CumOp, *compat.PLAIN_SOFTMAXES)):
            axis = node.op.axis
            axes = None if axis is None else np.atleast_1d(axis) % max(first.ndim, 1)
            matrix, kept = _reduced(self.of(first), shape_of(first), axes)
            return _stretched(matrix, () if axis is None else kept, shape)
        raise Unknown

    def _batched(self, x: Variable, batch_ndim: int, shape: Sequence[int]) -> Matrix:
        matrix, kept = _reduced(self.of(x), self.known.shape(x), range(batch_ndim, x.ndim))
        return _stretched(matrix, kept[:batch_ndim] + [1] * (len(shape) - batch_ndim), shape)

    def _mapped(self, node: Apply, result: Variable) -> Matrix:
        """For a scan's result that reads no state, as in the log-density of a Markov chain."""
        op, shape = node.op, self.known.shape(result)
        inputs, outputs = compat.fresh_body(op)
        steps = dict(
            zip(op.outer_nitsot_outs(node.outputs), op.inner_nitsot_outs(outputs), strict=True)
        )
        if op.info.as_while or result not in steps or self.known.value(node.inputs[0]) != shape[0]:
            raise Unknown
        rows = dict(zip(op.inner_seqs(inputs), op.outer_seqs(node.inputs), strict=True))
        wholes = dict(zip(op.inner_non_seqs(inputs), op.outer_non_seqs(node.inputs), strict=True))
        parts = [self._nothing(result)]
        for x in set(inputs).intersection(ancestors([steps[result]])):
            if x in rows and self.known.shape(rows[x])[0] == shape[0]:
                parts.append(self._batched(rows[x], 1, shape))
            elif x not in wholes or self.reaches(wholes[x]):
                raise Unknown
        return _union(parts)

    def _fixed(self, index: Any) -> Any:
        if isinstance(index, slice):
            return slice(*map(self._fixed, (index.start, index.stop, index.step)))
        return self.known.value(index) if isinstance(index, Variable) else index

    def _gathered(self, node: Apply) -> Matrix:
        """An index that a parameter decides may select any element along its axis."""
        table, moving = node.inputs[0], {}
        indices: list[Any] = []
        for index in compat.indices_of(node):
            try:
                fixed = self._fixed(index)
            except Unknown:
                if isinstance(index, slice) or index.dtype == "bool":
                    raise
                moving[len(indices)] = index
                fixed = np.zeros(self.known.shape(index), int)
            if fixed is None:
                raise Unknown
            indices += np.nonzero(fixed) if np.asarray(fixed).dtype == bool else [fixed]
        shape, parts = self.known.shape(table), []
        if self.reaches(table):
            matrix, kept = _reduced(self.of(table), shape, list(moving))
            parts.append(_taken(matrix, np.asarray(_places(kept)[tuple(indices)])))
        arrays = {axis: x for axis, x in enumerate(indices) if not isinstance(x, slice)}
        common = np.broadcast_shapes(*map(np.shape, arrays.values()))
        for axis, index in moving.items():
            # Indexing a table of an index's own places shows where NumPy puts each of them.
            places = np.broadcast_to(_places(self.known.shape(index)), common)
            lengths = [self.known.size(index) if a == axis else n for a, n in enumerate(shape)]
            numbered = np.arange(lengths[axis]).reshape(-1, *[1] * len(shape[axis + 1 :]))
            chosen = (*indices[:axis], places, *indices[axis + 1 :])
            parts.append(_taken(self.of(index), np.broadcast_to(numbered, lengths)[chosen]))
        return _union(parts)

    def _multiplied(self, node: Apply) -> Matrix:
        if not (is_product(node) or type(node.op).__name__ in ("Dot", "StructuredDot")):
            raise Unknown
        rows, columns = (*self.known.shape(node.outputs[0]), 1)[:2]
        results, parts = _places((rows, columns)), []
        for side, x in enumerate(node.inputs):
            if not self.reaches(x):
                continue
            if not isinstance(x.type, pt.TensorType) or hasattr(x.type, "format"):
                raise Unknown
            # With a transpose for the left operand, `x` stands on the right of `other`.
            places = _places(self.known.shape(x))
            places, targets = (
                (places.reshape(-1, columns), results) if side else (places.T, results.T)
            )
            if (nonzeros := self._nonzeros(node.inputs[1 - side])) is None:
                matrix, kept = _reduced(self.of(x), self.known.shape(x), [1 - side])
                parts.append(_stretched(matrix, [*kept, 1][:2], (rows, columns)))
                continue
            outer, inner = nonzeros if side else nonzeros[::-1]
            parts.append(_merged(self.of(x), places[inner], targets[outer], results.size))
            self.taken_as_finite += [x] * x.dtype.startswith("float")
        return _union(parts)

    def _nonzeros(self, x: Variable) -> tuple[Array, Array] | None:
        """The rows and columns of a matrix's nonzeros, if it is fixed and mostly zeros."""
        try:
            value = self.known.value(x)
        except Unknown:
            return None
        is_sparse = sparse.issparse(value) or 2 * np.count_nonzero(value) < value.size
        return value.nonzero() if is_sparse else None

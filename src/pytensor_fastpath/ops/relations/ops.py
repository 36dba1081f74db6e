"""Products with a comparison of keys, which choose their algorithm by the keys' lengths."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import config
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise
from pytensor_fastpath.dtypes import FLOATS, wide_dtype
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.ops.linear_map import LinearMap
from pytensor_fastpath.ops.portable import first_true, positions
from pytensor_fastpath.ops.relations import costs, kernels, levels

# The comparison with its sides exchanged.
CONVERSE = {"eq": "eq", "ge": "le", "le": "ge", "gt": "lt", "lt": "gt"}


def exchanged(keys: Sequence[Variable]) -> tuple[Variable, ...]:
    return tuple(keys[n ^ 1] for n in range(len(keys)))


def check_lengths(keys: Sequence[Any], columns: int) -> None:
    if any(len(x) != (len(keys[0]), columns)[n % 2] for n, x in enumerate(keys)):
        raise ValueError(kernels.MISMATCH)


def relation_mask(comparison: str, keys: Sequence[Variable]) -> Variable:
    """The boolean matrix of the comparison, as a stock graph."""
    mask = getattr(pt, comparison)(keys[0][:, None], keys[1])
    return mask & relation_mask("eq", keys[2:]) if keys[2:] else mask


def _constants(comparison: str, keys: Sequence[Variable]) -> dict[str, Any]:
    price = costs.LOOKUP if comparison == "eq" else costs.SEARCH
    return {"comparison": comparison, "two_keys": len(keys) == 4, "price": price}


def _multiply(comparison: str, keys: Sequence[Any], x: Any) -> Any:
    """The product in NumPy, along the first axis. The level -1 reads the last total, a zero."""
    check_lengths(keys, len(x))
    rows, columns = levels.levels(np, comparison, keys)
    totals = np.zeros((min(len(rows), len(columns)) + 2, *x.shape[1:]), wide_dtype(x.dtype))
    np.add.at(totals, columns[columns >= 0], x[columns >= 0])
    totals[:-1] = levels.running_totals(np, comparison, totals[:-1])
    return totals[rows]


class RelationProduct(LinearMap):
    """`comparison(a[:, None], b) @ x` along `axis`, for the inputs x, a and b.

    a and b have one dtype. "eq" may take a second such pair, which must be equal too.
    """

    __props__ = ("axis", "comparison")

    def __init__(self, axis: int, comparison: str) -> None:
        super().__init__(axis)
        self.comparison = comparison

    def make_node(self, x: Variable, *keys: Variable) -> Apply:
        return self._node([x, *keys], keys[0].type.shape[0])

    def rows(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> Any:
        return shapes[1][0]

    def transposed(self, x: Variable, *keys: Variable) -> Variable:
        return RelationProduct(self.axis, CONVERSE[self.comparison])(x, *exchanged(keys))

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        x, *keys = inputs
        gradient = pt.specify_shape(self.transposed(cotangents[0], *keys), x.type.shape)
        return [gradient, *(side.zeros_like(config.floatX) for side in keys)]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        x, *keys = inputs
        product = _multiply(self.comparison, keys, np.moveaxis(x, self.axis, 0))
        outputs[0][0] = np.moveaxis(product, 0, self.axis).astype(x.dtype, order="C")

    def decompose(self, x: Variable, *keys: Variable) -> list[Variable]:
        mask, x = relation_mask(self.comparison, keys), pt.moveaxis(x, self.axis, -1)
        if x.ndim == 1 or x.dtype not in FLOATS:
            return [pt.moveaxis(pt.switch(mask, x[..., None, :], 0).sum(-1), -1, self.axis)]
        # A matrix product takes less memory, but would spread a NaN or an infinity to all rows.
        matrix = mask.T.astype(x.dtype)
        sums = pt.dot(pt.switch(abs(x) < np.inf, x, 0), matrix)
        for is_spared, infinity in ((x < np.inf, np.inf), (x > -np.inf, -np.inf)):
            sums += pt.switch(pt.dot((~is_spared).astype(x.dtype), matrix) > 0, infinity, 0)
        return [pt.moveaxis(sums, -1, self.axis)]

    def source(self, node: Apply) -> KernelSource:
        constants = _constants(self.comparison, node.inputs[1:])
        return self._specialise(kernels.relation_product, node, counts=False, **constants)


class RelationCount(NativeOp):
    """The row sums of `comparison(a[:, None], b)` in `dtype`. For booleans that is `any`."""

    __props__ = ("comparison", "dtype")

    def __init__(self, comparison: str, dtype: str) -> None:
        self.comparison, self.dtype = comparison, dtype

    def make_node(self, *keys: Variable) -> Apply:
        return Apply(self, keys, [pt.tensor(dtype=self.dtype, shape=keys[0].type.shape)])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [shapes[0]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [side.zeros_like(config.floatX) for side in inputs]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Variable]:
        return [DisconnectedType()()]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        ones = np.ones(len(inputs[1]), "int64")
        outputs[0][0] = _multiply(self.comparison, inputs, ones).astype(self.dtype)

    def decompose(self, *keys: Variable) -> list[Variable]:
        return [relation_mask(self.comparison, keys).sum(1)]

    def source(self, node: Apply) -> KernelSource:
        return specialise(
            kernels.relation_count,
            counts=True,
            inner=1,
            dtype=np.dtype(self.dtype),
            accumulator=np.dtype("int64"),
            **_constants(self.comparison, node.inputs),
        )


class SortIntoChains(NativeOp):
    """Sorts the columns of `comparison(a[:, None], b)` so that each row's are contiguous.

    A second pair of keys, the strata, must be equal too. The outputs are the sorted columns,
    whether each is in the same stratum as the one before, and for each row the position of its
    last column, or -1. A row takes all columns from the start of its stratum up to that one.
    """

    __props__ = ("comparison",)

    def __init__(self, comparison: str) -> None:
        self.comparison = comparison

    def make_node(self, *keys: Variable) -> Apply:
        sides = zip(("int64", "bool", "int64"), (keys[1], keys[1], keys[0]), strict=True)
        return Apply(self, keys, [pt.tensor(dtype=d, shape=x.type.shape) for d, x in sides])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [shapes[1], shapes[1], shapes[0]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [side.zeros_like(config.floatX) for side in inputs]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Variable]:
        return [DisconnectedType()() for _ in outputs]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        check_lengths(inputs, len(inputs[1]))
        results = levels.chains(np, self.comparison, inputs)
        for output, values, variable in zip(outputs, results, node.outputs, strict=True):
            output[0] = values.astype(variable.dtype)

    def decompose(self, *keys: Variable) -> list[Variable]:
        """Within a stratum, the columns that more rows take come first, with ties in any order."""
        mask = relation_mask(self.comparison, keys)
        equal = keys if self.comparison == "eq" else keys[2:]
        rows_per_column, places = mask.sum(0), positions(keys[1])
        strata = pt.switch(
            rows_per_column > 0, first_true(relation_mask("eq", equal), 0) if equal else 0, -1
        )
        sources = pt.argsort(strata * (keys[0].shape[0] + 1) - rows_per_column)
        strata, taken = strata[sources], mask[:, sources]
        continues = pt.eq(strata, strata[places - 1]) & (places > 0)
        counts = taken.sum(1)
        return [sources, continues, pt.switch(counts > 0, first_true(taken, 1) + counts - 1, -1)]

    def source(self, node: Apply) -> KernelSource:
        return specialise(kernels.sort_into_chains, **_constants(self.comparison, node.inputs))

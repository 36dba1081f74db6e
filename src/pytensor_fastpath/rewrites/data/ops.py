"""The Ops that stand for fixed data in a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.exceptions import ShapeError

from pytensor_fastpath.compat import CompatibleOp

# Each array starts at a multiple of this many words of the pool.
_ALIGNMENT = 8


class FixedData(CompatibleOp):
    """A known array, which stock's rewrites treat as unknown. It is gone from a compiled graph.

    Its input is the pool: the function's one shared variable for all such arrays.
    """

    view_map = {0: [0]}  # noqa: RUF012 (as it will be, so nothing may overwrite it)

    def __init__(self, value: np.ndarray[Any, Any], data_name: str | None) -> None:
        self.value, self.data_name = value, data_name

    def __str__(self) -> str:
        return f"FixedData{{{self.data_name}}}"

    def make_node(self, pool: Variable) -> Apply:
        return Apply(self, [pool], [pt.tensor(dtype=self.value.dtype.name, shape=self.value.shape)])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [self.value.shape]

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = self.value


def packed(arrays: Sequence[np.ndarray[Any, Any]]) -> np.ndarray[Any, Any]:
    """One vector of int64: each array's offset and shape, and then their entries."""

    def aligned(words: int) -> int:
        return words + -words % _ALIGNMENT

    header: list[int] = []
    offsets = [aligned(sum(1 + array.ndim for array in arrays))]
    for array in arrays:
        header += [offsets[-1], *array.shape]
        offsets.append(offsets[-1] + aligned(-(-array.nbytes // 8)))
    pool = np.zeros(offsets[-1], "int64")
    pool[: len(header)] = header
    for array, offset in zip(arrays, offsets, strict=False):
        np.ndarray(array.shape, array.dtype, pool, 8 * offset)[...] = array
    return pool


class Unpack(CompatibleOp):
    """Views of the arrays in a pool that `packed` made. Its code depends on no value or length."""

    __props__ = ("types",)

    def __init__(self, types: Sequence[pt.TensorType]) -> None:
        self.types = tuple(types)
        self.view_map = {n: [0] for n in range(len(self.types))}

    def __str__(self) -> str:
        return "Unpack"

    def make_node(self, pool: Variable) -> Apply:
        return Apply(self, [pool], [kind() for kind in self.types])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        raise ShapeError("The lengths that the types leave open are in the pool")

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        [pool], place = inputs, 0
        for kind, output in zip(self.types, outputs, strict=True):
            offset, *shape = pool[place : place + 1 + kind.ndim]
            output[0] = np.ndarray(shape, kind.dtype, pool, 8 * offset)
            place += 1 + kind.ndim

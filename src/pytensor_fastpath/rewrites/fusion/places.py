"""The Ops whose result has a length that values decide. The next kernel takes it as an argument."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.exceptions import ShapeError

from pytensor_fastpath.compiler.library.searching import repeated_entries, true_places
from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise
from pytensor_fastpath.link.op import NativeOp


class _OfOpenLength(NativeOp):
    """Such an Op has no gradient, as rules emit it only after all gradients are taken."""

    __props__ = ()

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        raise ShapeError("values decide its length")


class TruePlaces(_OfOpenLength):
    """`flatnonzero` of booleans, or the entries of a vector `x` at those places."""

    def make_node(self, mask: Variable, x: Variable | None = None) -> Apply:
        if mask.dtype != "bool":
            raise TypeError(f"a mask must hold booleans, not {mask.dtype}")
        if x is None:
            return Apply(self, [mask], [pt.lvector()])
        return Apply(self, [mask, x], [pt.vector(dtype=x.dtype)])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        mask, *x = inputs
        outputs[0][0] = x[0][mask] if x else np.flatnonzero(mask).astype("int64")

    def source(self, node: Apply) -> KernelSource:
        return specialise(true_places)


class RepeatedEntries(_OfOpenLength):
    """`repeat` of a vector, by a vector of counts."""

    def make_node(self, x: Variable, counts: Variable) -> Apply:
        return Apply(self, [x, counts.astype("int64")], [pt.vector(dtype=x.dtype)])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = np.repeat(*inputs)

    def source(self, node: Apply) -> KernelSource:
        return specialise(repeated_entries)

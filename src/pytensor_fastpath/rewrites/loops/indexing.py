"""Indexing whose labels differ from step to step, as one read or write for all steps."""

from collections.abc import Callable, Container
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import along, shape_of
from pytensor_fastpath.ops.labels.ops import WrapLabels


def has_only_labels(node: Apply) -> bool:
    """Whether every part of the node's index is a slice or holds integers."""
    parts = (part for part in compat.indices_of(node) if not isinstance(part, slice))
    return all("int" in getattr(part, "dtype", "") for part in parts)


class Selection:
    """What the node's index selects in all steps, from one array or from a stack of one per step.

    `value` gives a variable's value in all steps. Those in `varying` have an axis for the steps.
    """

    def __init__(
        self,
        node: Apply,
        source: Variable,
        value: Callable[[Any], Any],
        varying: Container[Variable],
    ) -> None:
        self.op, index = node.op, compat.indices_of(node)
        is_stack = source.ndim > node.inputs[0].ndim
        axes = [axis for axis, part in enumerate(index) if not isinstance(part, slice)]
        ndim = max(index[axis].ndim for axis in axes)

        def for_all_steps(axis: int, part: Any) -> Any:
            if isinstance(part, slice):
                return slice(*map(value, (part.start, part.stop, part.step)))
            # Plain indexing checks its bounds, and Numba's fused indexing does not.
            checked = WrapLabels(clamps=not isinstance(self.op, compat.INDEX_WRITES))
            labels = checked(pt.as_tensor(value(part)), source.shape[axis + is_stack])
            return _padded(labels, ndim) if part in varying else labels

        steps = [along(pt.arange(shape_of(source)[0]), 0, 1 + ndim)] if is_stack else []
        self.selected = source[(*steps, *map(for_all_steps, range(len(index)), index))]
        # NumPy puts the labels' axes where the labels stand, if they are adjacent, or else first.
        place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self._here = list(range(1 + ndim) if is_stack else range(place, place + 1 + ndim))
        self._by_step = [0, *range(1 + place, 1 + place + ndim)]

    def read(self) -> Variable:
        return pt.moveaxis(self.selected, self._here, self._by_step)

    def write(self, stack: Variable) -> Variable:
        amounts = pt.moveaxis(_padded(stack, self.selected.ndim - 1), self._by_step, self._here)
        return pt.inc_subtensor(
            self.selected,
            amounts,
            set_instead_of_inc=self.op.set_instead_of_inc,
            ignore_duplicates=getattr(self.op, "ignore_duplicates", False),
        )


def _padded(stack: Variable, ndim: int) -> Variable:
    """`stack` with new axes after the first, so that each step has `ndim` axes."""
    return stack.dimshuffle(0, *["x"] * (ndim + 1 - stack.ndim), *range(1, stack.ndim))

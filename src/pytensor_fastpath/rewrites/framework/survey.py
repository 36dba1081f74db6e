"""Notes the largest arrays that the rules leave, before stock's fusion hides them."""

from collections import defaultdict
from math import prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph, Output
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.type import DenseTensorType

from pytensor_fastpath.graphs.patterns import (
    declared_shape,
    is_ours,
    scalar_value,
)
from pytensor_fastpath.rewrites.framework import remarks
from pytensor_fastpath.rewrites.framework.origins import nearest_names, user_line
from pytensor_fastpath.rewrites.framework.remarks import LargeArray, Shape

_SHOWN, _LEAST_ENTRIES = 3, 10_000
# For ranking alone, an unknown length counts as this.
_ASSUMED_LENGTH = 1000
# A CPU core computes this many entries in the time that a GPU takes to start a step.
_LEAST_GPU_STEP = 10_000


def _entries(shape: Shape) -> int:
    return prod(_ASSUMED_LENGTH if length is None else length for length in shape)


def _is_left_to_stock(x: Variable, fgraph: FunctionGraph) -> bool:
    if isinstance(x, Constant):
        readers = (client.op for client, _ in fgraph.clients[x])
        return not all(is_ours(op) or isinstance(op, Output) for op in readers)
    op = x.owner and x.owner.op
    return bool(op) and not (is_ours(op) or op.view_map or isinstance(op, AllocEmpty))


def inferred_shape(x: Variable, fgraph: FunctionGraph) -> Shape:
    """The lengths of the varying axes. Shape inference knows many that the type has lost."""
    inference = getattr(fgraph, "shape_feature", None)
    lengths = (
        scalar_value(inference.get_shape(x, axis)) if n is None and inference else n
        for axis, n in enumerate(x.type.shape)
    )
    return tuple(n for n in lengths if n != 1)


def _has_small_steps(node: Apply) -> bool:
    if not isinstance(node.op, Scan):
        return False
    made = (x for x in ancestors(node.op.inner_outputs) if x.owner)
    shapes: list[Any] = list(map(declared_shape, made))
    return all(None not in shape and prod(shape) < _LEAST_GPU_STEP for shape in shapes)


class Survey(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        if (record := remarks.BY_GRAPH.get(fgraph)) is None:
            return
        record.has_small_steps = any(map(_has_small_steps, fgraph.apply_nodes))
        by_shape: dict[Shape, dict[Variable, Shape]] = defaultdict(dict)
        for x in dict.fromkeys(x for n in fgraph.toposort() for x in (*n.inputs, *n.outputs)):
            if not isinstance(x.type, DenseTensorType) or _entries(x.type.shape) < _LEAST_ENTRIES:
                continue
            if (
                _is_left_to_stock(x, fgraph)
                and _entries(shape := inferred_shape(x, fgraph)) >= _LEAST_ENTRIES
            ):
                # Sorting the lengths reports an array and its transpose together.
                by_shape[tuple(sorted(shape, key=lambda n: n or 0))][x] = shape
        largest = sorted(by_shape, key=_entries, reverse=True)[:_SHOWN]
        record.largest = [_described(by_shape[shape]) for shape in largest]


def _described(arrays: dict[Variable, Shape]) -> LargeArray:
    widest = max(arrays, key=lambda x: np.dtype(x.dtype).itemsize)
    shape = arrays[widest]
    size = None if None in shape else _entries(shape) * np.dtype(widest.dtype).itemsize
    return LargeArray(shape, size, len(arrays), user_line(arrays), nearest_names(arrays))

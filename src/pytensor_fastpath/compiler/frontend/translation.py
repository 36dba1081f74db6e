"""Translates whole graphs, finding on the way the shapes that their types leave open."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarOp, ScalarType
from pytensor.scan.op import Scan
from pytensor.tensor.basic import ARange, Eye, Join, MakeVector
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.type import DenseTensorType
from pytensor.tensor.type_other import MakeSlice, NoneTypeT

from pytensor_fastpath import compat

# Some of these are imported only for the translations that they register.
from pytensor_fastpath.compiler.frontend import convolutions, dispatch, linear_algebra, nodes, scans  # noqa: F401
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.tensors import Unsupported, Value, require_supported
from pytensor_fastpath.graphs.patterns import has_own_rewrites, is_ours
from pytensor_fastpath.graphs.stabilising import specialised
from pytensor_fastpath.ops.labels import translation as labels  # noqa: F401

# What computes shapes and indices from other shapes.
_FOLDED = (Elemwise, ScalarOp, CAReduce, MakeVector, Join, ARange, Eye)
_LARGEST_FOLDED = 64
UNKNOWN_LENGTH = "a length is unknown"


def _is_array(x: Variable) -> bool:
    return isinstance(x.type, DenseTensorType | ScalarType) and x.type.dtype in v.DTYPES


class Translator:
    """Gives each variable that it can a value. That of a node's operand is a leaf, unless known."""

    def __init__(self, values: dict[Variable, Value], clients: Any = None) -> None:
        self.values, self.clients = values, clients or {}
        self._declared: dict[Variable, tuple[int, ...]] = {}

    def value_of(self, x: Variable) -> Any:
        if x not in self.values:
            if isinstance(x.type, NoneTypeT):
                return None
            require_supported(_is_array(x), f"it holds a {x.type}")
            shape = getattr(x.type, "shape", ())
            require_supported(isinstance(x, Constant) or None not in shape, UNKNOWN_LENGTH)
            self.values[x] = (
                v.constant(x.data, x.type.dtype) if isinstance(x, Constant) else leaf(x, shape)
            )
        return self.values[x]

    def translate(self, node: Apply) -> list[Value]:
        op = node.op
        require_supported(not op.destroy_map, "it works in place")
        for x in node.outputs:
            require_supported(_is_array(x), f"it holds a {x.type}")
        if isinstance(op, SpecifyShape) and (specified := self._specified(node)):
            return [specified]
        if isinstance(op, _FOLDED) and (folded := self._folded(node)):
            return folded
        if type(op) is Scan:
            results = scans.translate(
                node, [*map(self.value_of, node.inputs)], _inlined, self.clients
            )
        elif isinstance(op, OpFromGraph) and not is_ours(op):
            results = _inlined(op, [*map(self.value_of, node.inputs)])
        elif hasattr(op, "spelled_out"):
            results = _spelled_out(op, [*map(self.value_of, node.inputs)])
        else:
            results = dispatch.translate(node, self.value_of)
        for x, value in zip(node.outputs, results, strict=True):
            declared = getattr(x.type, "shape", ())
            require_supported(value.dtype == x.type.dtype and value.ndim == len(declared))
            require_supported(
                all(n in (None, own) for n, own in zip(declared, value.shape, strict=True))
            )
        return results

    def _specified(self, node: Apply) -> Value | None:
        """A kernel checks the shapes of its inputs, so it can take over the check of one."""
        x, declared = node.inputs[0], node.outputs[0].type.shape
        if x in self.values or isinstance(x, Constant) or None in declared:
            return None
        given = (v.static_int(self.value_of(n)) for n in node.inputs[1:])
        require_supported(all(n in (None, own) for n, own in zip(given, declared, strict=True)))
        require_supported(self._declared.setdefault(x, declared) == declared)
        return leaf(x, declared)

    def _folded(self, node: Apply) -> list[Value] | None:
        args = [self.value_of(x) for x in node.inputs]
        if any(x.data is None or x.size > _LARGEST_FOLDED or x.dtype[0] == "f" for x in args):
            return None
        if not isinstance(node.op, ARange | Eye):
            dispatch.translate(node, self.value_of)  # which declines what would raise
        outputs: list[list[Any]] = [[None] for _ in node.outputs]
        node.op.perform(node, [x.data for x in args], outputs)
        return [v.constant(data, x.dtype) for [data], x in zip(outputs, node.outputs, strict=True)]

    def infer_shapes(self, node: Apply) -> None:
        """For a node that stays stock's."""
        if all(None not in getattr(x.type, "shape", ()) for x in node.outputs):
            return
        with suppress(Unsupported, ShapeError, NotImplementedError):
            require_supported(
                hasattr(node.op, "infer_shape") and not isinstance(node.op, Scan | OpFromGraph)
            )
            given = [
                tuple(pt.constant(n, dtype="int64") for n in self.value_of(x).shape)
                if _is_array(x)
                else None
                for x in node.inputs
            ]
            for x, lengths in zip(node.outputs, compat.inferred_shapes(node, given), strict=True):
                require_supported(lengths is not None and _is_array(x))
                found = self._whole([pt.as_tensor(n) for n in lengths], list(node.inputs))
                self.values[x] = leaf(x, tuple(map(v.static_int, found)))

    def _whole(self, outputs: Sequence[Variable], inputs: Sequence[Variable]) -> list[Value]:
        for node in toposort(outputs, blockers=inputs):
            if not isinstance(node.op, MakeSlice):
                self.values.update(zip(node.outputs, self.translate(node), strict=True))
        return [self.value_of(x) for x in outputs]


def leaf(x: Variable, shape: tuple[int, ...]) -> Value:
    return Value("variable", (), shape, x.type.dtype, x)


def _spelled_out(op: Any, args: Sequence[Value]) -> list[Value]:
    """An Op of another family joins a kernel by giving its outputs in terms of plainer Ops."""
    inputs = [pt.tensor(dtype=x.dtype, shape=x.shape) for x in args]
    require_supported(outputs := op.spelled_out(*inputs))
    return Translator(dict(zip(inputs, args, strict=True)))._whole(outputs, inputs)


def _inlined(op: Any, args: Sequence[Value]) -> list[Value]:
    """The outputs of an Op's inner graph."""
    require_supported(not has_own_rewrites(getattr(op, "mode", None)), "it has a mode of its own")
    inputs, outputs = compat.fresh_body(op)
    for x, value in zip(inputs, args, strict=True):
        declared = getattr(x.type, "shape", ())
        require_supported(
            value is not None and len(declared) == value.ndim and value.dtype == x.type.dtype
        )
        require_supported(
            all(n in (None, own) for n, own in zip(declared, value.shape, strict=True))
        )
    if not isinstance(op, compat.FUSIBLE_GRAPHS):
        outputs = specialised(outputs, inputs)
    return Translator(dict(zip(inputs, args, strict=True)))._whole(outputs, inputs)

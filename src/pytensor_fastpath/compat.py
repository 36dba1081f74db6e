"""The only module that knows how PyTensor 2.38 and 3 differ."""

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any

import pytensor
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode, get_mode
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Constant, Variable, equal_computations
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import clone_replace
from pytensor.tensor import special, subtensor
from pytensor.tensor.basic import AllocDiag
from pytensor.tensor.type_other import MakeSlice, SliceType

from pytensor_fastpath.support import release

VERSION = release(pytensor.__version__)
_OLD = VERSION < (3,)

if _OLD:
    from pytensor.compile.function.types import Function, FunctionMaker
    from pytensor.tensor.rewriting.ofg import inline_ofg_node

    INDEX_READS: tuple[type, ...] = (subtensor.AdvancedSubtensor, subtensor.AdvancedSubtensor1)
else:
    from pytensor.compile.executor import Function
    from pytensor.compile.maker import FunctionMaker
    from pytensor.compile.rewriting import inline_ofg_node

    INDEX_READS = (subtensor.AdvancedSubtensor,)

INDEX_WRITES = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
LABEL_WRITES: tuple[type, ...] = (
    (subtensor.AdvancedIncSubtensor1,) if hasattr(subtensor, "AdvancedIncSubtensor1") else ()
)

# Whether stock's Numba products copy a reversed operand.
NUMBA_COPIES_REVERSED = _OLD
# The Ops for rank-one updates, which only 2.38 has.
GER: tuple[type, ...] = (import_module("pytensor.tensor.blas").Ger,) if _OLD else ()
C_GER: tuple[type, ...] = (import_module("pytensor.tensor.blas_c").CGer,) if _OLD else ()
# `IfElse` moved within the 3.3 series.
_has_conditional = find_spec("pytensor.conditional") is not None
IfElse = import_module("pytensor.conditional.op" if _has_conditional else "pytensor.ifelse").IfElse
CGemv = import_module("pytensor.tensor.blas_c" if _OLD else "pytensor.tensor.blas").CGemv
_linalg = import_module("pytensor.tensor.slinalg" if _OLD else "pytensor.tensor.linalg")
Cholesky, SolveTriangular = _linalg.Cholesky, _linalg.SolveTriangular

# Whether stock leaves an outer product a `Dot`, in the hope of a rank-one update.
OUTER_IS_A_DOT = _OLD
# Whether `x[100:200:2][::-1]` may come out empty: stock merges the two slices in int8.
FLIP_OF_SLICE_OVERFLOWS = VERSION < (3, 4)
# Whether a multivariate normal on Numba draws NaN, and does not raise, if Cholesky's method fails.
NUMBA_DRAWS_NAN = not _OLD
# Whether a scan of no steps raises if only its last state is read.
LAST_STATE_NEEDS_A_STEP = _OLD
# Whether `x[labels].inc(y)` raises if there turns out to be just one label.
SCATTER_NEEDS_TWO_LABELS = _OLD

WITH_CORE_SHAPE = import_module("pytensor.tensor.blockwise").OpWithCoreShape

# Ops that only one version has. An empty tuple matches nothing.
SOFTMAX_GRADIENT: tuple[type, ...] = (special.SoftmaxGrad,) if _OLD else ()
PLAIN_SOFTMAXES: tuple[type, ...] = (special.Softmax, special.LogSoftmax) if _OLD else ()
LOGSUMEXP: tuple[type, ...] = () if _OLD else (special.LogSumExp,)
# On 2.38, stock's own rewrites fail on a batch of determinants.
UNBATCHABLE: tuple[type, ...] = (
    tuple(getattr(import_module("pytensor.tensor.nlinalg"), name) for name in ("Det", "SLogDet"))
    if _OLD
    else ()
)
_symbolic = None if _OLD else import_module("pytensor.tensor.symbolic")
FUSIBLE_GRAPHS: tuple[type, ...] = tuple(
    getattr(_symbolic, name)
    for name in ("FusibleSymbolicOp", "FusibleSymbolicOpDerivative")
    if hasattr(_symbolic, name)
)

__all__ = ["Function", "FunctionMaker", "inline_ofg_node"]


class CompatibleOp(Op):
    """An Op that defines `output_shapes`, `pullback` and `pushforward` as 3.4 spells them."""

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        raise NotImplementedError

    if _OLD:

        def infer_shape(self, fgraph: FunctionGraph, node: Apply, shapes: Any) -> list[Any]:
            return self.output_shapes(node, shapes)

        def L_op(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
            return self.pullback(inputs, outputs, cotangents)

        def R_op(self, inputs: Any, points: Any) -> list[Variable | None]:
            tangents = [DisconnectedType()() if point is None else point for point in points]
            results = self.pushforward(inputs, self.make_node(*inputs).outputs, tangents)
            return [None if isinstance(r.type, DisconnectedType) else r for r in results]

    else:

        def infer_shape(self, node: Apply, shapes: Any) -> list[Any]:  # type: ignore[misc]
            return self.output_shapes(node, shapes)


def active_mode(fgraph: FunctionGraph) -> Mode:
    """The mode of the compile in progress; outside one, the default mode."""
    if _OLD:
        return get_mode(pytensor.config.mode)
    return pytensor.graph.rewriting.basic.get_active_mode(fgraph)


def is_inner_graph(fgraph: FunctionGraph) -> bool:
    """Whether it is the body of a scan or the like, being compiled within another function."""
    features = {type(feature).__name__ for feature in fgraph._features}
    return "Supervisor" in features and "PreserveVariableAttributes" not in features


def inferred_shapes(node: Apply, shapes: Sequence[Sequence[Variable] | None]) -> list[Any]:
    return node.op.infer_shape(*([None] if _OLD else []), node, shapes)


def indices_of(node: Apply) -> list[Any]:
    """The index of an indexing node as the user wrote it: variables, and slices of them."""
    writes = isinstance(node.op, (*INDEX_WRITES, *LABEL_WRITES))
    inputs = node.inputs[2 if writes else 1 :]
    if hasattr(node.op, "idx_list"):
        return list(subtensor.indices_from_subtensor(inputs, node.op.idx_list))
    return [_as_slice(index) if isinstance(index.type, SliceType) else index for index in inputs]


def _as_slice(index: Variable) -> Any:
    if isinstance(index, Constant):
        return index.data
    if index.owner is None or not isinstance(index.owner.op, MakeSlice):
        return index
    bounds = index.owner.inputs
    return slice(*(None if isinstance(b, Constant) and b.data is None else b for b in bounds))


def take(x: Variable, labels: Variable, axis: int) -> Variable:
    """`x[labels]` along an axis, by the Op that `specialize` would make of it."""
    if not _OLD:
        return x[(*[slice(None)] * axis, labels)]
    if axis == 0:
        return subtensor.advanced_subtensor1(x, labels)
    return subtensor.advanced_subtensor1(x.swapaxes(0, axis), labels).swapaxes(0, axis)


def join_parts(node: Apply) -> tuple[int | None, list[Variable]]:
    """A `Join`'s axis, if it is constant, and its operands."""
    if not _OLD:
        return node.op.axis, list(node.inputs)
    axis, *parts = node.inputs
    return (int(axis.data) % parts[0].ndim if isinstance(axis, Constant) else None), parts


def max_or_minus_infinity(x: Variable, axis: Any) -> Variable:
    """The maximum as softmax takes it, with its axes kept: -inf if empty, where `max` allows."""
    has_initial = "initial" in signature(x.max).parameters
    return x.max(axis, keepdims=True, **({"initial": float("-inf")} if has_initial else {}))


def is_gradient_of(client: Apply, node: Apply) -> bool:
    """Whether `client` is what differentiating the `OpFromGraph` in `node` makes."""
    differentiate = node.op.L_op if _OLD else node.op.pullback
    gradients = differentiate(node.inputs, node.outputs, client.inputs[-1:])
    expected: Any = next((g.owner.op for g in gradients if hasattr(g.type, "dtype")), None)
    if not hasattr(expected, "inner_outputs") or len(expected.inner_outputs) != len(client.outputs):
        return False
    graphs = [(op.inner_outputs, op.inner_inputs) for op in (expected, client.op)]
    return expected == client.op or equal_computations(
        graphs[0][0], graphs[1][0], graphs[0][1], graphs[1][1]
    )


def with_pullback(inputs: Any, outputs: Any, pullback: Callable[..., list[Variable]]) -> Op:
    """An Op with a custom gradient, which is inlined when the graph is compiled."""
    override = {"lop_overrides" if _OLD else "pullback": pullback}
    return OpFromGraph(inputs, outputs, inline=True, **override)


def is_same_graph(x: Variable, y: Variable) -> bool:
    """As `equal_computations`, for which no two `AllocDiag` Ops are equal on 2.38."""
    if not _OLD:
        return equal_computations([x], [y])

    def node_key(z: Variable) -> object:
        op = getattr(z.owner.op, "core_op", z.owner.op)
        op_key = (op.axis1, op.axis2, op.offset) if isinstance(op, AllocDiag) else z.owner.op
        return op_key, z.index, len(z.owner.inputs)

    pairs = [(x, y)]
    for a, b in pairs:
        if a is b:
            continue
        if a.owner is None or b.owner is None:
            if not equal_computations([a], [b]):
                return False
        elif node_key(a) != node_key(b):
            return False
        else:
            pairs += [p for p in zip(a.owner.inputs, b.owner.inputs, strict=True) if p not in pairs]
    return True


def fresh_body(op: Any) -> tuple[list[Variable], list[Variable]]:
    """A copy of an Op's inner inputs and outputs, on which new graphs can be built."""
    inputs = [x.type() for x in op.inner_inputs]
    copies = dict(zip(op.inner_inputs, inputs, strict=True))
    return inputs, list(clone_replace(op.inner_outputs, copies) if _OLD else op.fgraph.bind(copies))


def with_rewritten_body(op: Any, rewrite: Callable[[FunctionGraph], None]) -> Op:
    """A copy of an Op, whose inner graph `rewrite` has changed in place."""
    if _OLD:
        rewrite((op := op.clone()).fgraph)
        return op
    rewrite(body := op.fgraph.unfreeze())
    return op.clone_with_inner_graph(body)


def eigh_options(op: Any) -> tuple[bool, str]:
    """Whether `Eigh` or `Eigvalsh` reads the lower triangle, and its LAPACK driver."""
    if hasattr(op, "UPLO"):  # the `Eigh` of 2.38, which calls NumPy
        return op.UPLO == "L", "evd"
    return bool(op.lower), getattr(op, "driver", "evr")


def linalg_ops(*names: str) -> tuple[type, ...]:
    """Stock's factorisations, solves, inverses and determinants, by their names."""
    modules = ["decomposition.cholesky", "decomposition.lu", "inverse", "summary"]
    modules += ["solvers.general", "solvers.psd", "solvers.triangular", "solvers.lstsq"]
    modules += [f"decomposition.{name}" for name in ("eigen", "qr", "schur", "svd")]
    modules += ["constructors", "products", "solvers.linear_control", "solvers.tridiagonal"]
    old_paths = ["slinalg", "nlinalg", "_linalg.solve.linear_control", "_linalg.solve.tridiagonal"]
    paths = old_paths if _OLD else [f"linalg.{x}" for x in modules]
    namespaces = (vars(import_module(f"pytensor.tensor.{path}")) for path in paths)
    return tuple({module[name] for module in namespaces for name in names if name in module})

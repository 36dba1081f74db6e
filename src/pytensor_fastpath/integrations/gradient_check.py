"""Tells `pm.sample` that a log-density has a gradient, without building that gradient.

To choose step methods, PyMC differentiates the whole model and discards the result, which takes a
quarter of a large model's start. PyMC 5 does so once for each variable. A gradient exists if each
node on the way has one, and a model holds few kinds of node.
"""

from collections.abc import Iterator, Sequence
from inspect import unwrap
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import pytensor.scalar as ps
from pytensor import gradient
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.null_type import NullType
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Sum
from pytensor.tensor.shape import Shape, Shape_i

from pytensor_fastpath import switch
from pytensor_fastpath.graphs.fingerprints import Fingerprints, UndescribableError
from pytensor_fastpath.integrations import log_densities

# For each log-density, the kinds of node that are known to have gradients.
_checked: WeakKeyDictionary[Variable, set[Any]] = WeakKeyDictionary()
_stock_kinds: set[Any] = set()
_MOST_KINDS = 2**12
# Most nodes are of these Ops and scalar Ops, which have gradients for all real operands.
_DIFFERENTIABLE = {
    *(ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Neg, ps.Pow, ps.Sqr, ps.Sqrt, ps.Exp, ps.Log),
    *(ps.Log1p, ps.Sigmoid, ps.Softplus, ps.GammaLn, ps.Switch, ps.LT, ps.LE, ps.GT, ps.GE, ps.EQ),
    *(ps.AND, ps.OR, DimShuffle, Sum, All),
}


def _nodes_between(cost: Variable, wrt: Sequence[Variable]) -> Iterator[tuple[Apply, list[bool]]]:
    """The nodes that depend on the values of `wrt`, and for each input whether it does."""
    dependent = set(wrt)
    for node in toposort([cost]):
        varies = [x in dependent for x in node.inputs]
        if any(varies) and not isinstance(node.op, Shape | Shape_i):
            dependent.update(node.outputs)
            yield node, varies


def _has_gradient(node: Apply, varies: Sequence[bool]) -> bool:
    inputs = [x if isinstance(x, Constant) else x.type() for x in node.inputs]
    outputs = Apply(node.op, inputs, [x.type() for x in node.outputs]).outputs
    floats = [x.type if x.dtype.startswith("float") else x.type.clone("float64") for x in outputs]
    results = gradient.grad(
        None,
        [x for x, is_varying in zip(inputs, varies, strict=True) if is_varying],
        known_grads={x: type_() for x, type_ in zip(outputs, floats, strict=True)},
        disconnected_inputs="ignore",
        return_disconnected="disconnected",
        null_gradients="return",
    )
    return not any(isinstance(x.type, NullType) for x in results)


def _class_of(node: Apply) -> type:
    return type(node.op.scalar_op if type(node.op) is Elemwise else node.op)


def _is_known_to_have_gradient(node: Apply, varies: Sequence[bool], operands: Any) -> bool:
    """Remembers the answer for later models, if the Op's description decides it."""
    if _class_of(node) in _DIFFERENTIABLE and not any("complex" in x.dtype for x in node.inputs):
        return True
    try:
        kind = (
            None if isinstance(node.op, HasInnerGraph) else (Fingerprints().of(node.op), operands)
        )
    except UndescribableError:
        kind = None
    if kind in _stock_kinds:
        return True
    if (has_one := _has_gradient(node, varies)) and kind and len(_stock_kinds) < _MOST_KINDS:
        _stock_kinds.add(kind)
    return has_one


def is_differentiable(cost: Variable, wrt: Sequence[Variable]) -> bool:
    """True if the gradient surely exists. If false, only building it can tell."""
    checked = _checked.setdefault(cost, set())
    try:
        for node, varies in _nodes_between(cost, wrt):
            kind = node.op, *varies, *((x.type.dtype, x.type.ndim) for x in node.inputs)
            if kind not in checked and not _is_known_to_have_gradient(node, varies, kind[1:]):
                return False
            checked.add(kind)
    except Exception:
        return False
    return True


class _Gradients:
    """Stands in for `pytensor.gradient` where PyMC reads only the types of the gradients."""

    def __getattr__(self, name: str) -> Any:
        return getattr(gradient, name)

    def grad(self, cost: Variable, wrt: Any, **options: Any) -> Any:
        if switch.is_enabled() and is_differentiable(cost, wrt if isinstance(wrt, list) else [wrt]):
            log_densities.release(cost)
            return wrt
        return gradient.grad(cost, wrt, **options)


def register(mcmc: ModuleType) -> None:
    # Asking the module `pymc` for an attribute that it lacks makes it import ArviZ's plots.
    members = (x for x in vars(mcmc).values() if not isinstance(x, ModuleType))
    functions = (x for x in members if getattr(x, "__module__", "") == mcmc.__name__)
    users = [x.__name__ for x in functions if "tg" in _names_in(x)]
    if mcmc.tg is not gradient or users != ["assign_step_methods"]:
        raise TypeError("PyMC's samplers take their gradients in another way")
    vars(mcmc)["tg"] = _Gradients()


def _names_in(function: Any) -> tuple[str, ...]:
    return getattr(getattr(unwrap(function), "__code__", None), "co_names", ())

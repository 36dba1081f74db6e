"""Finds the translation of a node's Op."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import Blockwise

from pytensor_fastpath.compiler.ir.guards import Unsupported, require_supported, same
from pytensor_fastpath.compiler.ir.lengths import Shape
from pytensor_fastpath.compiler.ir.operations import Placeholder
from pytensor_fastpath.compiler.ir.tensors import Value, placeholder
from pytensor_fastpath.graphs.patterns import is_from_pytensor
from pytensor_fastpath.scopes import set_within

# A translation takes the node, its Op and its inputs' values, and returns its outputs' values.
Translation = Callable[..., Value | list[Value]]
_TRANSLATIONS: dict[type | str, Translation] = {}
_BATCHED: set[type | str] = set()
_trial: ContextVar["Trial | None"] = ContextVar("fastpath_trial", default=None)
T = TypeVar("T", bound=Translation)


def translates(*op_classes: type | str, is_batched: bool = False) -> Callable[[T], T]:
    """A batched translation takes any number of leading axes, and so serves a Blockwise too.

    An Op of a package that may not be imported, such as PyMC, is given by its class's full name.
    """

    def register(function: T) -> T:
        _TRANSLATIONS.update(dict.fromkeys(op_classes, function))
        if is_batched:
            _BATCHED.update(op_classes)
        return function

    return register


def translation_of(op: Any, is_batched: bool = False) -> Translation | None:
    """A subclass of a stock Op may mean something else, so only a few are taken for their base."""
    is_inherited = is_from_pytensor(op) or isinstance(op, CheckAndRaise)
    name = f"{type(op).__module__}.{type(op).__name__}"
    classes: Any = type(op).__mro__ if is_inherited else [type(op), name]
    base = next((base for base in classes if base in _TRANSLATIONS), None)
    return _TRANSLATIONS[base] if base and (base in _BATCHED or not is_batched) else None


class Trial(NamedTuple):
    """A translation that only tests which nodes can fuse."""

    is_lazy: bool  # the backend skips the side of an `ifelse` that is not taken, as C does


class BetterInStock(Unsupported):
    """A kernel could run the node, but should not."""


@contextmanager
def trial(is_lazy: bool = False) -> Iterator[None]:
    """Marks translations that only test which nodes can fuse. Their open lengths are `UNKNOWN`."""
    with set_within(_trial, Trial(is_lazy)):
        yield


def must_be_lazy() -> bool:
    return (current := _trial.get()) is not None and current.is_lazy


def leave_to_stock_if(is_slower: Callable[[], bool], reason: str) -> None:
    """Refuses a slow node, but only in a trial: once fused, it stays so for any lengths."""
    if _trial.get() and is_slower():
        raise BetterInStock(reason)


def omitted(shape: Shape, dtype: str) -> Value:
    """Stands for a result that only stock computes. The node is translated if nothing reads it."""
    return placeholder(shape, dtype, omitted)


def require_computed(x: Value) -> None:
    is_omitted = isinstance(x.op, Placeholder) and x.op.source is omitted
    require_supported(not is_omitted, "only stock computes one of its results")


def batches_as_declared(node: Apply, *args: Value) -> None:
    """Stock raises where a length of 1 would have to broadcast, though its type left it open."""
    for axis in range(node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0):
        pairs = zip(args, node.inputs, strict=True)
        lengths = [x.shape[axis] for x, operand in pairs if operand.type.shape[axis] != 1]
        for length in lengths:
            same(length, lengths[0])

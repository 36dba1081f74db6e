"""Finds the translation of a node's Op."""

from collections.abc import Callable
from typing import TypeVar

from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import subscripts
from pytensor_fastpath.compiler.ir.tensors import Unsupported, Value, require_supported
from pytensor_fastpath.graphs.patterns import op_name

# From the node, its Op and the values of its inputs.
Translation = Callable[..., Value | list[Value]]
_TRANSLATIONS: dict[type, Translation] = {}
_BATCHED: set[type] = set()
T = TypeVar("T", bound=Translation)


def translates(*kinds: type, is_batched: bool = False) -> Callable[[T], T]:
    """A batched translation takes any number of leading axes, and so serves a Blockwise too."""

    def register(function: T) -> T:
        _TRANSLATIONS.update(dict.fromkeys(kinds, function))
        _BATCHED.update(kinds * is_batched)
        return function

    return register


def batches_as_declared(node: Apply, *args: Value) -> None:
    for axis in range(node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0):
        pairs = zip(args, node.inputs, strict=True)
        require_supported(
            len({x.shape[axis] for x, given in pairs if given.type.shape[axis] != 1}) <= 1
        )


def translate(node: Apply, value_of: subscripts.Lookup) -> list[Value]:
    """A subclass of a stock Op may mean something else, so only a few are taken for their base."""
    if type(node.op) in (Subtensor, *compat.INDEX_READS):
        return subscripts.read(node, value_of)
    if type(node.op) in (*compat.INDEX_WRITES, *compat.LABEL_WRITES):
        return subscripts.write(node, value_of)
    op = node.op.core_op if type(node.op) is Blockwise else node.op
    is_stock = type(op).__module__.startswith("pytensor.")
    kinds = type(op).__mro__ if is_stock or isinstance(op, CheckAndRaise) else [type(op)]
    kind = next((kind for kind in kinds if kind in _TRANSLATIONS), None)
    if kind is None or (op is not node.op and kind not in _BATCHED):
        raise Unsupported(f"it holds {op_name(node.op)}")
    found = _TRANSLATIONS[kind](node, op, *map(value_of, node.inputs))
    return found if isinstance(found, list) else [found]

"""`map_sum`, for direct use."""

from collections.abc import Callable, Iterator
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.type import RandomType

from pytensor_fastpath.rewrites.loops.accumulating import first_or_zeros, wide_zeros

_UNEQUAL = "the leaves of map_sum's data must be equally long"


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(branch)
    else:
        yield tree


def _rebuilt(tree: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _rebuilt(branch, leaves) for key, branch in tree.items()}
    if not isinstance(tree, list | tuple):
        return next(leaves)
    branches = [_rebuilt(branch, leaves) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)


def _sequences(data: Any) -> list[Variable]:
    """The leaves, checked to be equally long."""
    leaves = [pt.as_tensor(leaf) for leaf in _leaves(data)]
    if not leaves or any(leaf.ndim == 0 for leaf in leaves):
        raise TypeError(
            "data must hold arrays with a row for each step; a list is a container, not an array"
        )
    lengths = {leaf.type.shape[0] for leaf in leaves} - {None}
    if len(lengths) > 1:
        raise ValueError(f"{_UNEQUAL}, but have the lengths {sorted(lengths)}")
    count = lengths.pop() if lengths else leaves[0].shape[0]

    def checked(leaf: Variable) -> Variable:
        if leaf.type.shape[0] is not None or (leaf is leaves[0] and isinstance(count, Variable)):
            return leaf
        leaf = CheckAndRaise(ValueError, _UNEQUAL)(leaf, pt.eq(leaf.shape[0], count))
        return pt.specify_shape(leaf, (count, *[None] * (leaf.ndim - 1)))  # JAX drops the check

    return [checked(leaf) for leaf in leaves]


def map_sum(fn: Callable[..., Any], data: Any, rng: Variable | None = None) -> Any:
    """The sum of `fn(row)` over the rows of `data`, without storing the steps.

    `data` and what `fn` returns are tensors, or nested tuples, lists and dicts of them. `fn` is
    called once. The sums have the dtypes that `sum` gives; of no rows, they are zeros.

    With a random generator `rng`, `fn(row, rng)` returns `(value, next_rng)`, and the result is
    `(sums, last_rng)`.
    """
    if rng is not None and not isinstance(getattr(rng, "type", None), RandomType):
        raise TypeError(
            f"rng must be a PyTensor generator, such as pytensor.shared(default_rng()), "
            f"not {type(rng).__name__}"
        )
    sequences, states = _sequences(data), [] if rng is None else [rng]
    rows = [pt.tensor(dtype=x.dtype, shape=x.type.shape[1:]) for x in sequences]
    inputs = [*rows, *(state.type() for state in states)]
    result, *advanced = _called(fn, _rebuilt(data, iter(rows)), inputs[len(rows) :])
    values = [pt.as_tensor(leaf) for leaf in _leaves(result)]
    _check_draws(values, inputs)

    def bound(outputs: list[Variable], args: list[Variable]) -> list[Variable]:
        return graph_replace(outputs, dict(zip(inputs, args, strict=True)), strict=False)

    def step(*arguments: Variable) -> list[Variable]:
        totals = arguments[len(rows) : len(rows) + len(values)]
        new = bound(
            values + advanced, [*arguments[: len(rows)], *arguments[len(rows) + len(values) :]]
        )
        return [*(total + x for total, x in zip(totals, new, strict=False)), *new[len(values) :]]

    zeros = [wide_zeros(x) for x in bound(values, [*map(first_or_zeros, sequences), *states])]
    outputs = pytensor.scan(
        step, sequences, [*zeros, *states], n_steps=sequences[0].shape[0], return_updates=False
    )
    outputs = outputs if isinstance(outputs, list) else [outputs]
    # `scan` returns its buffers without their first rows, which are the sums of no steps.
    sums = (
        out.owner.inputs[0][-1].astype(x.sum().dtype)
        for out, x in zip(outputs, values, strict=False)
    )
    tree = _rebuilt(result, sums)
    return tree if rng is None else (tree, outputs[-1])


def _called(fn: Callable[..., Any], row: Any, states: list[Variable]) -> list[Any]:
    returned = fn(row, *states)
    if states:
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        if not (is_pair and isinstance(getattr(returned[1], "type", None), RandomType)):
            raise TypeError("with rng, fn must return (value, next_rng)")
    result = list(returned) if states else [returned]
    if not (leaves := list(_leaves(result[0]))) or any(leaf is None for leaf in leaves):
        raise TypeError("fn must return a tensor, or nested tuples, lists and dicts of tensors")
    return result


def _check_draws(values: list[Variable], inputs: list[Variable]) -> None:
    for x in ancestors(values):
        generators = [
            y for y in (x.owner.inputs if x.owner else ()) if isinstance(y.type, RandomType)
        ]
        if (
            generators
            and set(inputs) & set(ancestors([x]))
            and not set(inputs) & set(ancestors(generators))
        ):
            raise ValueError(
                "fn draws from a generator that does not advance between rows: pass it as rng"
            )

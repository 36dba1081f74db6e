"""The JAX form of the choice between the filter and the dense factor."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.rewrites.series.guard import MOST_DENSE_POINTS, FilterOrDense
from pytensor_fastpath.rewrites.series.ops import SeriesOp, SeriesPullback, dense_graph


def _dense_form(op: SeriesOp, types: Sequence[Any], read: Sequence[int]) -> Callable[..., Any]:
    """JAX takes the gradient, since PyTensor's has an `arange` whose length may be open."""
    if not isinstance(op, SeriesPullback):
        return jax_funcify(FunctionGraph(*dense_graph(op, types, read), clone=False))
    count = len(op.read)
    forward = _dense_form(op.op, types[:-count], op.read)

    def pullback(*arguments: Any) -> Any:
        gradients = jax.vjp(forward, *arguments[:-count])[1](arguments[-count:])
        return tuple(gradients[k] for k in read)

    return pullback


@jax_funcify.register(FilterOrDense)
def _filter_or_dense(op: FilterOrDense, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    count = len(op.read)
    # Without a checkpoint, `jax.grad` would fill the dense form's matrices with zeros at each call.
    dense = jax.checkpoint(_dense_form(op.op, [x.type for x in node.inputs[1:-count]], op.read))

    def choose(needs_dense: Any, *arguments: Any) -> Any:
        operands, results = arguments[:-count], arguments[-count:]
        if len(operands[0]) <= MOST_DENSE_POINTS:  # JAX reserves memory for both sides
            results = jax.lax.cond(needs_dense, lambda: dense(*operands), lambda: results)
        return results if count > 1 else results[0]

    return choose

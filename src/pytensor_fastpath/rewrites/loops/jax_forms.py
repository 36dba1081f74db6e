"""`Chunked` in JAX. Chunks are recomputed in reverse mode, which then stores no steps either."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.ops import devices
from pytensor_fastpath.ops.jax_forms import at_full_precision
from pytensor_fastpath.rewrites.loops import costs
from pytensor_fastpath.rewrites.loops.ops import Chunked


@jax_funcify.register(Chunked)
def _chunked(op: Chunked, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    stock = jax_funcify.dispatch(OpFromGraph)(op, node=node, **kwargs)
    several = len(node.outputs) > 1

    def chunked(*inputs: Any) -> Any:
        sequences = [jnp.asarray(x) for x in inputs[1 : 1 + op.n_sequences]]

        def body(*rows: Any) -> list[Any]:
            results = stock(inputs[0], *rows, *inputs[1 + op.n_sequences :])
            return [jnp.asarray(x) for x in (results if several else [results])]

        def advance(sums: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            parts = jax.checkpoint(body, prevent_cse=False)(*rows)
            return [a + b for a, b in zip(sums, parts, strict=False)], parts[op.n_sums :]

        count, step = len(sequences[0]), _steps_a_chunk(body, sequences)
        whole = 0 if count <= step else count - count % step
        results = body(*(x[whole:] for x in sequences))
        if whole:
            chunks = [x[:whole].reshape(whole // step, step, *x.shape[1:]) for x in sequences]
            sums, stacks = jax.lax.scan(advance, results[: op.n_sums], chunks)
            rests = zip(stacks, results[op.n_sums :], strict=True)
            results = sums + [
                jnp.concatenate([x.reshape(whole, *y.shape[1:]), y]) for x, y in rests
            ]
        return results if several else results[0]

    return at_full_precision(chunked)


def _steps_a_chunk(body: Callable[..., Any], sequences: list[Any]) -> int:
    """The chunk size, from how the arrays grow with a step. The node's own may be a tracer."""

    def equations(steps: int) -> list[Any]:
        rows = (jax.ShapeDtypeStruct((steps, *x.shape[1:]), x.dtype) for x in sequences)
        return jax.make_jaxpr(body)(*rows).eqns

    fewer, more = equations(2), equations(3)
    sizes = ([x.aval.size for equation in side for x in equation.outvars] for side in (fewer, more))
    growth = max((b - a for a, b in zip(*sizes, strict=False)), default=1)
    has_product = any(equation.primitive.name == "dot_general" for equation in more)
    if growth >= costs.JAX_UNCHUNKED_STEP and not has_product and not devices.is_gpu():
        return 1
    return max(1, costs.CHUNK_ENTRIES // max(growth, 1))

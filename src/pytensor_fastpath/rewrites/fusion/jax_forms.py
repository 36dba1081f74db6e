"""XLA fuses by itself, so JAX meets a kernel only in a graph that another mode has rewritten."""

from collections.abc import Callable
from typing import Any

import jax
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.rewrites.fusion.ops import FusedLoops


@jax_funcify.register(FusedLoops)
def _fused_loops(op: FusedLoops, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    narrowed = jax.dtypes.canonicalize_dtype
    types = [jax.ShapeDtypeStruct(x.type.shape, narrowed(x.dtype)) for x in node.outputs]

    def on_host(*inputs: Any) -> list[Any]:
        typed = (value.astype(x.dtype) for x, value in zip(node.inputs, inputs, strict=True))
        results = op.get_params(node)(*typed)
        return [result.astype(kind.dtype) for result, kind in zip(results, types, strict=True)]

    def fused_loops(*inputs: Any) -> Any:
        results = jax.pure_callback(on_host, types, *inputs, vmap_method="sequential")
        return results if len(results) > 1 else results[0]

    return fused_loops

"""JAX runs a fused Op of format 3 on the host."""

from collections.abc import Callable
from typing import Any

import jax
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.link.launching import run
from pytensor_fastpath.stored.programs import FusedInstructions


@jax_funcify.register(FusedInstructions)
def _on_host(op: FusedInstructions, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    narrowed = jax.dtypes.canonicalize_dtype
    types = [jax.ShapeDtypeStruct(x.type.shape, narrowed(x.dtype)) for x in node.outputs]

    def callback(*inputs: Any) -> list[Any]:
        pairs = zip(run(op.program(node), *inputs), types, strict=True)
        return [result.astype(struct.dtype) for result, struct in pairs]

    def fused(*inputs: Any) -> Any:
        results = jax.pure_callback(callback, types, *inputs, vmap_method="sequential")
        return results if len(results) > 1 else results[0]

    return fused

"""`Chunked` for Numba: a loop around stock's form of its graph."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch.basic import (
    numba_funcify_and_cache_key,
    numba_njit,
    register_funcify_and_cache_key,
)

from pytensor_fastpath.compiler.runtime import running
from pytensor_fastpath.link import numba_call  # the module, as it may still be loading
from pytensor_fastpath.rewrites.loops.ops import Chunked, Stepwise

_SOURCE = """
def chunked({inputs}):
    count, step = len(x1), x0.item()
    {skip}
    start = 0
    {parts} = body({chunk})
    {begin}
    for start in range(step, count, step):
        check_signals()
        {parts} = body({chunk})
        {update}
    return {results}
"""


@register_funcify_and_cache_key(Chunked)
def _chunked(op: Chunked, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str | None]:
    body, key = numba_funcify_and_cache_key.dispatch(OpFromGraph)(op, node=node, **kwargs)
    inputs, outputs = [f"x{n}" for n in range(len(node.inputs))], range(len(node.outputs))
    rows = "[start : start + step]"
    update = [f"out{n} += part{n}" if n < op.n_sums else f"out{n}{rows} = part{n}" for n in outputs]
    begin = [
        f"out{n} = part{n}.copy()"
        if n < op.n_sums
        else f"out{n} = np.empty((count,) + part{n}.shape[1:], part{n}.dtype); {update[n]}"
        for n in outputs
    ]
    passed_on = ", ".join(inputs[-len(outputs) :])
    source = _SOURCE.format(
        skip=f"if step == 0: return {passed_on}" if isinstance(op, Stepwise) else "",
        inputs=", ".join(inputs),
        parts=", ".join(f"part{n}" for n in outputs),
        chunk=", ".join(x + rows if 1 <= n <= op.n_sequences else x for n, x in enumerate(inputs)),
        begin="; ".join(begin),
        update="; ".join(update),
        results=", ".join(f"out{n}" for n in outputs),
    )
    namespace: dict[str, Any] = {"__name__": __name__, "np": np, "body": body}
    running.addresses()  # loads the runtime, which `check_signals` calls
    namespace["check_signals"] = numba_call.check_signals
    exec(source, namespace)
    return numba_njit(namespace["chunked"]), key and sha256((key + source).encode()).hexdigest()

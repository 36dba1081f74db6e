"""The rule that takes `pm.ode.DifferentialEquation` into a kernel."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.frontend.translation import translated
from pytensor_fastpath.compiler.ir.guards import Unsupported, require_supported, same_shape
from pytensor_fastpath.compiler.ir.tensors import placeholder
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired
from pytensor_fastpath.rewrites.framework.rule import Context, Stage, graph_rule
from pytensor_fastpath.rewrites.odes.ops import Integrate


@graph_rule("odes", Stage.BEFORE_FUSION)
def integrate_natively(context: Context) -> Iterator[tuple[Variable, Fired | Declined]]:
    """odeint(a function in Python) -> a Runge-Kutta kernel that calls the compiled system"""
    ode_class = getattr(sys.modules.get("pymc.ode.ode"), "DifferentialEquation", None)
    if not context.is_native or not context.runs("fuse_loops"):
        return
    systems: dict[Any, Integrate] = {}
    for node in [node for node in context.fgraph.toposort() if type(node.op) is ode_class]:
        try:
            op = systems[node.op] = systems.get(node.op) or _integrator(node.op)
        except Unsupported as reason:
            declined = Declined(f"an ODE is solved by SciPy: {reason}", None, node.inputs)
            yield node.outputs[0], declined
            continue
        states, sensitivities = _solution(node, op)
        new = [states, sensitivities] if context.clients(node.outputs[1]) else [states]
        message = "an ODE is solved in a kernel, which leaves a stiff or large problem to SciPy"
        yield node.outputs[0], Fired(new, message, new[:1], replaces=node.outputs[: len(new)])


def _integrator(ode: Any) -> Integrate:
    """Uses the graph that PyMC compiled, as the user's function may read since-changed values."""
    times, maker = ode._augmented_times, ode._augmented_func.maker
    require_supported(times.dtype == "float64", "it is not in float64")
    gaps = np.diff(times)
    is_ordered = np.isfinite(times).all() and (min(gaps, default=-1) >= 0 or (gaps <= 0).all())
    require_supported(gaps.size and is_ordered, "its times are not in order")
    require_supported(len(maker.inputs) == 4, "its function reads a shared variable")
    n = ode.n_states
    # The sensitivities are solved even where nothing reads them, as in stock. They take part in
    # the choice of steps, so the curve would otherwise depend on whether a gradient is taken.
    state = pt.dvector(shape=(n + n * ode.n_p,))
    inputs = [state, pt.dscalar(), pt.dvector(shape=(ode.n_p,))]
    function = Subgraph.between(maker.fgraph.inputs, maker.fgraph.outputs)
    _, slopes = function.graph([state[:n], *inputs[1:], state[n:]])
    outputs = [pt.concatenate(slopes).astype("float64")]
    [slope] = translated(inputs, outputs, [placeholder(x.type.shape, x.dtype) for x in inputs])
    same_shape(slope.shape, state.type.shape)
    return Integrate(Subgraph.between(inputs, outputs), times)


def _solution(node: Apply, op: Integrate) -> list[Variable]:
    ode, n = node.op, node.op.n_states
    start, theta = map(pt.specify_shape, node.inputs, (n, ode.n_theta))
    both = op(pt.concatenate([start, ode._sens_ic]), pt.concatenate([start, theta]))
    return [both[:, :n], both[:, n:].reshape((ode.n_times, n, ode.n_p))]


RULES = [integrate_natively]

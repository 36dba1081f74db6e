import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad

from pytensor_fastpath.rewrites.framework import remarks
from tests.helpers import check, fused_nodes, like

N = 1200


def fired(fn):
    """The rules of this family that made a compiled function."""
    return {r.rule for r in remarks.kept(fn.maker.fgraph) if r.fired and r.family == "likelihoods"}


def longest_axis(fn):
    variables = (x for node in fused_nodes(fn) for x in (*node.inputs, *node.outputs))
    shapes = (getattr(x.type, "shape", ()) for x in variables)
    return max(n or 0 for shape in shapes for n in shape)


def checked(formula, *values, backend="python", rtol=None, gradient=True):
    """Compiles the formula and the gradient of its first result, and compares them as written."""
    inputs = [like(value) for value in values]
    outputs = formula(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if gradient:
        outputs += pytensor.grad(outputs[0], inputs, disconnected_inputs="ignore")
    return check(dict(zip(inputs, map(np.asarray, values), strict=True)), outputs, backend, rtol)


def as_sampled(model):
    """One vector of parameters, the log-density and its gradient, and a point to try."""
    point = model.initial_point(random_seed=0)
    [logp], joined = join_nonshared_inputs(point, [model.logp()], model.value_vars)
    logp = rewrite_pregrad(logp)
    start = np.concatenate([point[x.name].ravel() for x in model.value_vars])
    start = start + 0.3 * np.random.default_rng(1).normal(size=start.size)
    return joined, [logp, pt.grad(logp, joined)], start

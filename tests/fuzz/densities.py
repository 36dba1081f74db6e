"""Compares random models' log-densities and gradients with stock's.

`python -m tests.fuzz.densities --models 500 --backend numba`
"""

import sys
from functools import partial

import numpy as np
import pymc as pm
import pytensor
from pymc.pytensorf import join_nonshared_inputs, make_shared_replacements, rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph.utils import MethodNotDefined

import pytensor_fastpath as fastpath
from pytensor_fastpath.integrations.runs import fixable_data, running
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.rewrites.framework import remarks
from tests.fuzz import campaign, models
from tests.fuzz.differences import slope_difference
from tests.fuzz.excuses import EXCUSES
from tests.fuzz.oracle import Reference, difference
from tests.helpers import MODES, compiled

EXTREMES = (0.0, 1e-9, 8.0, 20.0, 38.0, 100.0, 400.0, 720.0, 1e4, 1e160)
# On "c" stock's Ops are interpreted, and SciPy differs from C's library at the ends of the range.
IN_FULL = {"c": "cvm"}
# What a function returns, by seed. NUTS asks for both, and SMC or Metropolis for the value alone.
BOTH = ("logp", "gradient")
ASKED = (BOTH, ("logp",), BOTH, BOTH, ("logp",), ("gradient",), BOTH)


def _points(size, rng):
    """Two ordinary ones, then wider ones, then some with a few extreme entries."""
    points = [scale * rng.normal(size=size) for scale in (0.3, 1, 3, 10)] + [np.zeros(size)]
    for _ in range(5):
        point, count = 0.5 * rng.normal(size=size), rng.integers(1, 4)
        point[rng.integers(size, size=count)] = rng.choice(EXTREMES, count) * rng.choice([-1, 1])
        points.append(point)
    return points


def _as_sampled(seed, kinds):
    """The model, one vector of its continuous parameters, and the outputs."""
    model, _ = models.build(seed, kinds)
    shapes = model.eval_rv_shapes()
    point = {x.name: np.ones(shapes[x.name], x.dtype) for x in model.value_vars}
    free = model.continuous_value_vars
    whole = []  # not always, as a step whose rows are all needed is not worth a rewrite
    if seed % 4 == 0:
        whole += model.logp(model.observed_RVs[:1], sum=False)
    if seed % 3 == 0:
        whole += model.replace_rvs_by_values(model.deterministics)
    graph = density_graph(model, point, ASKED[seed % len(ASKED)], whole)
    return model, *graph, sum(point[x.name].size for x in free)


def density_graph(model, point, asked=BOTH, whole=()):
    """One vector of the continuous parameters, and the outputs. A gradient may not exist."""
    free = model.continuous_value_vars
    imputed = make_shared_replacements(point, free, model)
    (logp, *others), joined = join_nonshared_inputs(point, [model.logp(), *whole], free, imputed)
    if "gradient" not in asked:
        return joined, [logp, *others]
    stable = rewrite_pregrad(logp)
    try:
        gradient = pytensor.grad(stable, joined, disconnected_inputs="ignore")
    except (NullTypeGradError, NotImplementedError, MethodNotDefined):
        gradient = np.nan * joined
    return joined, [*[stable] * ("logp" in asked), gradient, *others]


def compile_in_a_run(model, joined, outputs, backend):
    def in_a_run(*arguments, **options):
        with running(fixable_data(model) if fastpath.is_enabled() else {}):
            # With fusion, which the quick "c" mode of other tests leaves out.
            return pm.compile(*arguments, **options | {"mode": MODES[backend], "random_seed": 0})

    return compiled([joined], outputs, backend, in_a_run)


def results_at(fn, point):
    given = point.copy()
    results = [np.array(x) for x in fn(given)]
    assert np.array_equal(given, point), "the input was changed"
    return results


def count_slopes(fn, point, counts):
    """Checks the gradient by finite differences, if it is finite. Returns what is wrong."""
    logp, gradient, *_ = results_at(fn, point)
    if not (np.isfinite(logp) and np.isfinite(gradient).all()):
        return None
    reason = slope_difference(lambda x: fn(x)[0], [point], [gradient], np.random.default_rng(0))
    counts["finite differences " + ("differ, as in stock" if reason else "agree")] += 1
    return reason


def interpreting():
    """What PyMC compiles along the way is then interpreted."""
    return pytensor.config.change_flags(mode=MODES["python"], cxx="")


def _left_to_stock(fn):
    """The Ops outside the plugin's kernels."""
    ops = [node.op for node in fn.maker.fgraph.apply_nodes]
    return {f"unfused {op!s:.40}" for op in ops if not isinstance(op, NativeOp)}


def _undefined_gradient(got, expected, reference, wrong):
    """Where the density is zero, a gradient that is not finite may be NaN or an infinity."""
    if expected[0] != -np.inf:
        return wrong
    return [wrong[0], wrong[1] & (np.isfinite(got[1]) | np.isfinite(expected[1])), *wrong[2:]]


def _difference(seed, counts, backend, kinds):
    """Stock's Python linker is the quick reference. Where it differs, stock on that backend is."""
    with fastpath.disabled():
        try:
            *graph, size = _as_sampled(seed, kinds)
            stock = compile_in_a_run(*graph, "python")
            points = _points(size, np.random.default_rng(seed))
            expected = [results_at(stock, point) for point in points]
        except Exception as error:  # such as a censored distribution that has no `logcdf`
            counts[f"refused by stock: {error!r:.70}"] += 1
            return None
    ours, native = compile_in_a_run(*_as_sampled(seed, kinds)[:3], backend), None
    fired = {remark.rule for remark in remarks.kept(ours.maker.fgraph) if remark.fired}
    asked = ASKED[seed % len(ASKED)]
    excuses = (*EXCUSES, *[_undefined_gradient] * (asked == BOTH))
    counts.update(["compared", f"asked for {' and '.join(asked)}", *fired, *_left_to_stock(ours)])
    for n, (point, wanted) in enumerate(zip(points, expected, strict=True)):
        counts["finite points"] += bool(np.isfinite(wanted[0]).all())
        got, reference = results_at(ours, point), Reference(stock, [point])
        with fastpath.disabled():
            if not (reason := difference(got, wanted, reference, excuses)):
                continue
            native = native or compile_in_a_run(*graph, IN_FULL.get(backend, backend))
            if difference(got, results_at(native, point), reference, excuses):
                return f"at point {n}, of {asked}, {reason}"
        counts["points where stock's own backends differ"] += 1
    if asked == BOTH and (reason := count_slopes(ours, points[0], counts)):
        print(f"note on {seed}: as in stock, {reason}", flush=True)
    return None


def fault(seed, counts, backend, kinds=models.KINDS):
    with interpreting():
        reason = _difference(seed, counts, backend, kinds)
        return reason and f"{models.build(seed, kinds)[1]}: {reason}"


def main():
    parser = campaign.parser_for(__doc__)
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1000, help="of the first model")
    parser.add_argument("--backend", choices=MODES, default="c")
    parser.add_argument("--kinds", nargs="+", choices=models.KINDS, default=list(models.KINDS))
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.models)
    judge = partial(fault, backend=arguments.backend, kinds=arguments.kinds)
    return campaign.run(judge, seeds, arguments)


if __name__ == "__main__":
    sys.exit(main())

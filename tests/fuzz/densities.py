"""Compares random models' log-densities and gradients with stock's.

`python -m tests.fuzz.densities --models 500 --backend numba`
"""

import argparse
import sys
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
from pymc.pytensorf import join_nonshared_inputs, make_shared_replacements, rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Constant
from pytensor.graph.utils import MethodNotDefined

import pytensor_fastpath as fastpath
from pytensor_fastpath.integrations.runs import fixable_data, running
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.rewrites.framework import remarks
from tests.fuzz import models
from tests.fuzz.differences import slope_error
from tests.helpers import MODES, compiled

TOLERANCE = 1e-10  # of an output's largest magnitude
EXTREMES = (0.0, 1e-9, 8.0, 20.0, 38.0, 100.0, 400.0, 720.0, 1e4, 1e160)
# On "c" stock's Ops are interpreted, and SciPy differs from C's library at the ends of the range.
IN_FULL = {"c": "cvm"}
_LEAST_LOG = -np.log(np.finfo(float).max)
_ROUNDING = (ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Pow, ps.UnaryScalarOp)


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
    return model, *with_gradient(model, point, whole), sum(point[x.name].size for x in free)


def with_gradient(model, point, whole=()):
    """One vector of the continuous parameters, and the outputs. A missing gradient is NaN."""
    free = model.continuous_value_vars
    imputed = make_shared_replacements(point, free, model)
    (logp, *others), joined = join_nonshared_inputs(point, [model.logp(), *whole], free, imputed)
    logp = rewrite_pregrad(logp)
    try:
        others.insert(0, pytensor.grad(logp, joined, disconnected_inputs="ignore"))
    except (NullTypeGradError, NotImplementedError, MethodNotDefined):
        others.insert(0, np.nan * joined)
    return joined, [logp, *others]


def compile_in_a_run(model, joined, outputs, backend):
    def in_a_run(*arguments, **options):
        with running(fixable_data(model) if fastpath.is_enabled() else {}):
            # With fusion, which the quick "c" mode of other tests leaves out.
            return pm.compile(*arguments, **options | {"mode": MODES[backend]})

    return compiled([joined], outputs, backend, in_a_run)


def results_at(fn, point):
    given = point.copy()
    results = [np.array(x) for x in fn(given)]
    assert np.array_equal(given, point), "the input was changed"
    return results


def _jittered(fn, point, rng):
    """An interpreted function's results, with each rounded operation off by an ulp or two."""
    fgraph = fn.maker.fgraph
    known = dict(zip(fgraph.inputs, [point, *(x.data for x in fn.input_storage[1:])], strict=True))
    known |= {x: x.data for x in fgraph.variables if isinstance(x, Constant)}
    for node in fgraph.toposort():
        inputs = [known[x] for x in node.inputs]
        inputs = [np.copy(x) if isinstance(x, np.ndarray) else x for x in inputs]
        cells = [[None] for _ in node.outputs]
        node.op.perform(node, inputs, cells)
        for x, [value] in zip(node.outputs, cells, strict=True):
            if isinstance(getattr(node.op, "scalar_op", None), _ROUNDING) and x.dtype == "float64":
                value = np.asarray(value * (1 + 2.0**-52 * rng.integers(-2, 3, np.shape(value))))
            known[x] = value
    return [known[x] for x in fgraph.outputs]


def rounding_noise(fn, point, expected):
    """How far rounding alone moves each of stock's results."""
    rng = np.random.default_rng(0)
    runs = [_jittered(fn, point, rng) for _ in range(8)]
    errors = [np.abs(np.array([run[n] for run in runs]) - x) for n, x in enumerate(expected)]
    return [np.where(np.isfinite(x), x, 0).max(0) for x in errors]


def difference(got, expected, noise=None, fired=()):
    """Why the results are not allowed, given stock's. None if they are."""
    names = ["logp", "gradient", *(f"output {n}" for n in range(2, len(expected)))]
    for name, a, b, slack in zip(names, got, expected, noise or [0] * len(names), strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{name} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        if name == "gradient" and not np.isfinite(expected[0]):
            continue  # a sampler rejects the point
        finite = np.isfinite(b)
        scale = 1 + np.abs(b[finite]).max(initial=0)
        wrong = finite & ~(np.abs(a - b) <= TOLERANCE * scale + 20 * slack)
        if name != "gradient" and "double_complement" not in fired:
            # A rule may cancel a `log` and an `exp` that leaves the range in stock. A sum can be
            # that low with a check lost, so there only a table's rule is excused.
            may_cancel = name != "logp" or "tabulate_terms" in fired
            mended = may_cancel & (b == -np.inf) & (a < _LEAST_LOG)
            wrong |= np.where(np.isinf(b), (a != b) & ~mended, np.isnan(b) & np.isfinite(a))
        if wrong.any():
            place = np.flatnonzero(wrong)[0]
            return f"{name}[{place}] is {a.flat[place]}, not {b.flat[place]}"
    return None


def gradient_error(fn, point):
    """By finite differences. None where there is no finite gradient to check."""
    logp, gradient, *_ = results_at(fn, point)
    if not (np.isfinite(logp) and np.isfinite(gradient).all()):
        return None
    return slope_error(lambda x: float(fn(x)[0]), [point], [gradient], np.random.default_rng(0))


def _left_to_stock(fn):
    """The Ops outside the plugin's kernels."""
    ops = [node.op for node in fn.maker.fgraph.apply_nodes]
    return {f"unfused {op!s:.40}" for op in ops if not isinstance(op, NativeOp)}


def fault(seed, backend, kinds=models.KINDS, counts=None):
    """Stock's Python linker is the quick reference. Where it differs, stock on that backend is."""
    counts = Counter() if counts is None else counts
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
    counts.update(["compared", *fired, *_left_to_stock(ours)])
    differs = partial(difference, fired=fired)
    for n, (point, wanted) in enumerate(zip(points, expected, strict=True)):
        counts["finite points"] += bool(np.isfinite(wanted[0]))
        if not differs(got := results_at(ours, point), wanted):
            continue
        with fastpath.disabled():
            if not (reason := differs(got, wanted, noise := rounding_noise(stock, point, wanted))):
                continue
            native = native or compile_in_a_run(*graph, IN_FULL.get(backend, backend))
        if differs(got, results_at(native, point), noise):
            return f"at point {n}, {reason}"
    if (error := gradient_error(ours, points[0])) is not None:
        counts["finite differences"] += 1
        if error > 1e-4:
            print(f"seed {seed}: finite differences are off by {error:.0e}, as in stock")
    return None


def faults(seeds, backend, kinds=models.KINDS, counts=None):
    """Each with its seed and its model's story."""
    for seed in seeds:
        with (
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="ignore"),
            pytensor.config.change_flags(mode=MODES["python"], cxx="", on_opt_error="raise"),
        ):
            try:
                reason = fault(seed, backend, kinds, counts)
            except Exception as error:
                reason = " ".join(repr(error).split())[:300]
            story = reason and models.build(seed, kinds)[1]
        if reason:
            yield f"seed {seed} ({story}): {reason}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1000, help="of the first model")
    parser.add_argument("--backend", choices=MODES, default="c")
    parser.add_argument("--kinds", nargs="+", choices=models.KINDS, default=models.KINDS)
    arguments, counts = parser.parse_args(), Counter()
    seeds = range(arguments.seed, arguments.seed + arguments.models)
    for report in faults(seeds, arguments.backend, arguments.kinds, counts):
        counts["faults"] += 1
        print(report, flush=True)
    print(*(f"{name}: {count}" for name, count in counts.items()), sep="\n")
    print(f"{len(seeds)} models, {counts['faults']} faults")
    return bool(counts["faults"])


if __name__ == "__main__":
    sys.exit(main())

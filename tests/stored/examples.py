"""A small graph for each of our Ops. `python -m tests.stored.examples` stores this release's."""

import pickle
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.scan import until

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.ops.precision import FullPrecision
from pytensor_fastpath.rewrites.cumulative.ops import Convolution
from pytensor_fastpath.rewrites.data.open_rows import DataFormula
from pytensor_fastpath.rewrites.data.ops import FixedData
from pytensor_fastpath.rewrites.draws.ops import CovarianceRoot
from pytensor_fastpath.rewrites.fusion.places import RepeatedEntries, TruePlaces
from pytensor_fastpath.rewrites.joins.ops import FirstMatches
from pytensor_fastpath.rewrites.odes.ops import Integrate
from pytensor_fastpath.rewrites.pairwise.holding import Held, HeldEye
from pytensor_fastpath.rewrites.products.ops import SelectedDot, SparseDot, VariableSparseDot
from pytensor_fastpath.rewrites.series.guard import FilterOrDense
from pytensor_fastpath.rewrites.series.ops import SeriesCovariance, SeriesFactor
from tests.helpers import MODES, compiled

FOLDER = Path(__file__).parent / "pytensor-{}.{}".format(*compat.VERSION)


def gaussian_gradients(scale):
    for times in (np.arange(16.0), np.delete(np.arange(17.0), 5)):
        factor = pt.linalg.cholesky(pt.exp(-abs(times[:, None] - times) / scale))
        yield pt.grad(pt.linalg.solve_triangular(factor, times, lower=True).sum(), scale)


def series_placeholders(w):
    times, noise, layout = pt.as_tensor(np.arange(3.0)), pt.specify_shape(w, 3), ((1, False),)
    inputs = [times, noise, w[0], w[1], w[2]]
    _, solved = (factor := SeriesFactor(layout, solves=True, is_sorted=True))(*inputs, noise)
    guarded = FilterOrDense(factor, (1,))(w[0] > 0, *solved.owner.inputs, solved)
    return [SeriesCovariance(layout)(*inputs), pt.grad(solved.sum(), w), guarded]


def sparse_gradient(scale):
    band = np.eye(24, k=1) + np.eye(24, k=-1)
    factor = pt.linalg.cholesky(3 * np.eye(24) - scale * band)
    return pt.grad(pt.log(factor.diagonal()).sum(), scale)


def straight_line(w):
    """Both solvers are exact for it."""
    inputs = [pt.dvector(shape=(3,)), pt.dscalar(), pt.dvector(shape=(3,))]
    w = pt.specify_shape(w, 3)
    return Integrate(Subgraph.between(inputs, [2 * inputs[2]]), np.arange(3.0))(w, w)


def doublings(start):
    def step(x):
        return 2 * x, until(x > 9)

    return pytensor.scan(step, None, [start], n_steps=20, return_updates=False)


def graph():
    """Inputs, their values, and outputs that need every Op once they are rewritten for C."""
    i, w, X, mask = pt.lvector("i"), pt.dvector("w"), pt.dmatrix("X"), pt.matrix("m", dtype="bool")
    points = np.arange(12.0).reshape(3, 4) / 7
    values = [np.array([2, 0, 2]), np.array([1.0, 2, 3]), points, np.tri(3, dtype=bool)]
    outputs = [
        fastpath.scatter_add(fastpath.gather(w, i), i, 3),
        SparseDot(0).apply(np.tri(3) * 2, w),
        mask @ w,
        fastpath.reverse_cumsum(w),
        pt.grad(w.cumprod().sum(), w),
        pt.grad(pt.exp(-fastpath.sqdist(X)).sum(), X),
        ((X[:, None] * X) ** 2).sum(-1),
        pt.eq(i[:, None], i).any(1),
        *fastpath.equal_pairs(i, i),
        fastpath.map_sum(lambda row: pt.sin(row).max(), X),
        X[::-1] @ X.T,
        (w[:, None] > w) @ w,
        pytensor.scan(lambda k: X[k].max(), [i], return_updates=False),
        FirstMatches()(i, i)[0],
        *gaussian_gradients(w[0]),
        pt.logsumexp(pt.where(w >= w[:, None], w, -np.inf), axis=1),
        Convolution(0, -1, 3)(w, w),
        CovarianceRoot()(X @ X.T + np.eye(3)),
        sparse_gradient(w[0]),
        straight_line(w),
        doublings(w[0]),
        pt.grad(pt.log(pt.exp(-fastpath.sqdist(X)).sum(1)).sum(), X),
    ]
    return [i, w, X, mask], values, outputs


def stored():
    inputs, values, outputs = graph()
    i, w, X, _ = inputs
    fn = pytensor.function(inputs, outputs, mode=MODES["c"], name="stored")
    # These are in graphs only, as in one that `model.logp()` returns.
    unrewritten = [fastpath.sqdist(X), HeldEye("float64")(3, 3, 0) @ Held()(w)]
    unrewritten += [TruePlaces()(i > 0), RepeatedEntries()(w, i)]
    unrewritten.append(VariableSparseDot(0, True)(w, pt.arange(4), i, pt.constant(3), w))
    unrewritten.append(
        SelectedDot()(w, pt.constant(np.tri(3)), pt.constant(np.tri(3).T.ravel()), i)
    )
    unrewritten.append(FixedData(values[2], "X")())
    unrewritten.append(FullPrecision([X], [X @ X.T])(X))
    unrewritten += series_placeholders(w)
    unrewritten.append(DataFormula(Subgraph.between([w], [pt.gammaln(w)]))(w))
    return {
        "function": fn,
        "graph": (inputs, outputs + unrewritten),
        "values": values,
        "expected": compiled(inputs, outputs + unrewritten)(*values),
    }


class WithoutPaths(pickle.Pickler):
    def reducer_override(self, x):
        if type(x).__name__ in ("FunctionMaker", "FunctionGraph"):
            x.name = None  # PyTensor 2.38 names an inner function after the file that compiles it
        return NotImplemented


if __name__ == "__main__":
    pytensor.config.traceback__limit = 0
    contents = stored()
    FOLDER.mkdir(exist_ok=True)
    with open(FOLDER / f"{version('pytensor-fastpath')}.pickle", "xb") as file:
        WithoutPaths(file).dump(contents)

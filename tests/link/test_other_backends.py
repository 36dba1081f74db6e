"""On a backend that has no form for our Ops, they turn back into stock's."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import vectorize_graph
from scipy.special import logsumexp

import pytensor_fastpath as fastpath
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd
from pytensor_fastpath.ops.relations.ops import RelationCount, RelationProduct, SortIntoChains
from pytensor_fastpath.ops.running_sum import RunningSum
from pytensor_fastpath.rewrites.cumulative.chains import Chains
from pytensor_fastpath.rewrites.cumulative.ops import LinearRecurrence, RunningMax
from pytensor_fastpath.rewrites.framework.decomposition import Decompose
from pytensor_fastpath.rewrites.joins.ops import EqualPairs, FirstMatches
from pytensor_fastpath.rewrites.pairwise.holding import Held, HeldEye
from pytensor_fastpath.rewrites.products.ops import SparseDot
from tests.helpers import assert_same, like, literal, nodes, with_gradient

pytestmark = pytest.mark.filterwarnings("ignore:Skipping `Check")

_rng = np.random.default_rng(0)
X, NONE = _rng.normal(size=(2, 7)), np.zeros(0)
WILD = np.array([[1, np.inf, 2, -np.inf, 3, np.nan, 4], X[0]])
LABELS, LAYERS = np.int8([3, -1, 0, 3, 6, -7, 2]), _rng.integers(-1, 9, size=(7, 2))
WEIGHTS = pt.constant(_rng.normal(size=(7, 2)))
DECAYS = np.array([9, 0.5, 2, 0, 0.25, 3, 0])
A, B = np.array([2, np.nan, -0.0, 5, 2]), np.array([2, 0, np.nan, 2, 7, 1, 0])
KEYS = A, B, np.array([0, 0, 1, 1, 2]), np.array([0, 1, 0, 2, 1, 1, 0])


def chain_sums(x, *keys):
    """The order within a tie is open, so the chains are judged by the sums that they give."""
    kinds = [("eq", keys[:2]), ("eq", keys), ("ge", keys[:2]), ("lt", keys)]
    found = (Chains(*SortIntoChains(name)(*own), x.shape[1]) for name, own in kinds)
    return [chains.times(x, 1) for chains in found]


def relations(x, *keys):
    products = [RelationProduct(1, name)(x, *keys[:2]) for name in ("eq", "ge", "lt")]
    counts = [RelationCount("gt", "int32")(*keys[:2]), RelationCount("eq", "bool")(*keys)]
    return [*products, RelationProduct(0, "eq")(x[0], *keys), *counts]


def labelled(x, i):
    taken = fastpath.gather(x, i, axis=1)
    return [taken, fastpath.scatter_add(taken, i, x.shape[1], axis=1)]


def batched(x, batch):
    i = like(LABELS, static=False)
    return [*vectorize_graph(labelled(x, i), {i: batch}), fastpath.sqdist(x[:, :, None], x[:1].T)]


def nested(x, i):
    inner = OpFromGraph([row := x[0].type(), labels := i.type()], [fastpath.gather(row, labels)])
    steps = fastpath.map_sum(lambda row: fastpath.reverse_cumsum(inner(row, i)), x)
    return [steps, pt.vectorize(inner, "(n),(m)->(m)")(x, i)]


# What to build, and the values of its inputs.
CASES = {
    "labels": (lambda x, i: with_gradient(labelled(x, i)[1], x), X, LABELS),
    "labels of integers": (labelled, np.int8(9 * X), LABELS),
    "one label": (labelled, X.astype("float32"), np.uint8([4])),
    "no labels": (labelled, X[:, :0], LABELS[:0]),
    "layers": (
        lambda x: [op(1)(x, LAYERS, 7, *w) for op in (Gather, ScatterAdd) for w in ([], [WEIGHTS])],
        WILD,
    ),
    "sparse": (lambda x: [SparseDot(1).apply(np.triu(X.T @ X)[:4], x)], X),
    "running sums": (lambda x: [RunningSum(1)(x), fastpath.reverse_cumsum(x, 1)], X),
    "recurrence": (
        lambda x, d: [LinearRecurrence(1, back)(x, d) for back in (False, True)],
        WILD,
        DECAYS,
    ),
    "running maximum": (
        lambda x, d: [RunningMax()(row, d > 0) for row in (x[0], x[1])],
        WILD,
        DECAYS,
    ),
    "relations": (relations, WILD, *KEYS),
    "relations of integers": (relations, np.int32(9 * X), *KEYS),
    "relations without columns": (relations, X[:, :0], A, NONE, A, NONE),
    "chains": (chain_sums, WILD, *KEYS),
    "first matches": (FirstMatches(), A, B),
    "pairs": (lambda *keys: [*EqualPairs()(*keys), *EqualPairs()(*keys[:2])], *KEYS),
    "sized pairs": (lambda a, b: [*EqualPairs(3)(a, b), *EqualPairs(40)(a, b)], A, B),
    "no keys": (lambda a, b: [*EqualPairs(2)(a, b), *FirstMatches()(a, b)], A, NONE),
    "distances": (lambda x: with_gradient(fastpath.sqdist(x.T, x.T[:3]), x), X),
    "held": (lambda x: [Held()(x), HeldEye("float64")(3, 4, 1)], X),
    "batches": (batched, X, np.stack([LABELS, LABELS[::-1]])),
    "inner graphs": (nested, X, LABELS),
}


def holds_our_ops(fgraph):
    ops = [getattr(node.op, "core_op", node.op) for node in nodes(fgraph)]
    bodies = (op.fgraph for op in ops if hasattr(op, "inner_outputs"))
    return any("fastpath" in type(op).__module__ for op in ops) or any(map(holds_our_ops, bodies))


def rewritten(inputs, outputs, mode, rewriter):
    fgraph = FunctionGraph(inputs, outputs)
    with pytensor.config.change_flags(mode=mode):
        rewriter.rewrite(fgraph)
    return fgraph


@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_a_decomposition_agrees_with_its_op(name, static):
    build, *values = CASES[name]
    inputs = [like(value, static) for value in values]
    outputs = build(*inputs)
    fgraph = rewritten(inputs, outputs, "PYTORCH", Decompose())
    assert holds_our_ops(FunctionGraph(inputs, outputs)) and not holds_our_ops(fgraph)
    assert_same(literal(fgraph.inputs, fgraph.outputs)(*values), literal(inputs, outputs)(*values))


def test_a_bad_label_still_raises():
    x, i = pt.dmatrix(), pt.lvector()
    fgraph = rewritten([x, i], labelled(x, i), "PYTORCH", Decompose())
    with pytest.raises(IndexError):
        literal(fgraph.inputs, fgraph.outputs)(X, [7])


@pytest.mark.parametrize(
    ("mode", "stays"),
    [
        ("MLX", False),
        (Mode("pytorch", None), False),
        (Mode("mlx", "fast_compile"), False),
        (get_mode("PYTORCH").excluding("fastpath").including("canonicalize"), False),
        ("JAX", True),
        ("FAST_COMPILE", True),
    ],
)
@pytest.mark.parametrize("switch", [fastpath.enable, fastpath.disable])
def test_it_depends_on_the_backend_alone(mode, stays, switch):
    x, i = pt.dvector(), pt.lvector()
    switch()
    outputs = [fastpath.gather(x, i), pt.eye(5)[i] @ x]
    assert holds_our_ops(rewritten([x, i], outputs, mode, get_mode(mode).optimizer)) == stays


@pytest.fixture
def mlx():
    """Without `mx.compile`, which calls a C++ compiler for each formula."""
    pytest.importorskip("mlx.core")
    return Mode(type(get_mode("MLX").linker)(use_compile=False), get_mode("MLX").provided_optimizer)


@pytest.mark.parametrize(
    "name",
    [
        "labels",
        "recurrence",
        "first matches",
        "layers",
        "running sums",
        "relations",
        "chains",
        "sized pairs",
        "distances",
        "batches",
    ],
)
def test_decompositions_run_on_mlx(name, mlx):
    build, *values = CASES[name]
    inputs = [like(value, static=name == "chains") for value in values]
    outputs = build(*inputs)
    got = pytensor.function(inputs, outputs, mode=mlx)(*values)
    for a, b in zip(got, literal(inputs, outputs)(*values), strict=True):
        np.testing.assert_allclose(np.asarray(a), b, rtol=1e-4, atol=1e-5)


def test_a_bad_label_gives_nan_on_mlx(mlx):
    x, i = pt.dmatrix(), pt.lvector()
    taken, sums = pytensor.function([x, i], labelled(x, i), mode=mlx)(X, [1, 7])
    assert np.isnan(taken).tolist() == [[False, True]] * 2 and np.isnan(sums).all()


@pytest.mark.compiles
def test_a_model_is_built_first_and_then_compiled_for_mlx(rng):
    pytest.importorskip("mlx.core")
    group, times, a = rng.integers(20, size=300), rng.normal(size=300), rng.normal(size=20)
    with pm.Model() as model:
        risk = pt.eye(20)[pm.Data("group", group)] @ pm.Flat("a", shape=20)
        t = pm.Data("t", times)
        pm.Potential("cox", risk - pt.log((t >= t[:, None]) @ pt.exp(risk)))
    logp = pm.pytensorf.rewrite_pregrad(model.logp())
    assert holds_our_ops(FunctionGraph(outputs=[logp]))
    totals = logsumexp(np.where(times >= times[:, None], a[group], -np.inf), 1)
    got = model.compile_fn(logp, mode="MLX")({"a": a})
    np.testing.assert_allclose(got, (a[group] - totals).sum(), rtol=1e-4)

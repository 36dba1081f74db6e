"""Computations over all pairs run as fused loops, and `pm.gp` gets exact distances."""

from collections.abc import Iterator

import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Eye
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot

from pytensor_fastpath.compiler.ir.lengths import SHORT
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import op_name, scalar_op_of, static_bytes, varying_axes
from pytensor_fastpath.graphs.stabilising import late_stabilisations
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, graph_rule, rule
from pytensor_fastpath.rewrites.pairwise import (
    batches,
    costs,
    lengthscales,
    polarization,
)
from pytensor_fastpath.rewrites.pairwise.contractions import unflattened
from pytensor_fastpath.rewrites.pairwise.formulas import PairAnalysis
from pytensor_fastpath.rewrites.pairwise.functions import sqdist
from pytensor_fastpath.rewrites.pairwise.holding import Held, HeldEye, should_hold
from pytensor_fastpath.rewrites.pairwise.inlining import OPAQUE, inlined
from pytensor_fastpath.rewrites.pairwise.operands import Operands, PairFormula, size_of
from pytensor_fastpath.rewrites.pairwise.ops import PairPolynomial
from pytensor_fastpath.rewrites.pairwise.plan import PairRegion
from pytensor_fastpath.rewrites.pairwise.values import DIV, LOG, POW, has_features

_UNFOLDED = (Stage.MODEL, Stage.BEFORE_FOLDING)


@rule("pairwise", tracks=[Elemwise], stages=_UNFOLDED)
def exact_distances(node: Apply, context: Context) -> Outcome:
    """|x|² + |y|² - 2 x @ y.T -> sqdist(x, y), where it is clipped at zero, as in pm.gp"""
    [out] = node.outputs
    if not isinstance(node.op.scalar_op, ps.Add) or out.dtype not in FLOATS:
        return None
    if not any(polarization.is_clip_at_zero(client) for client in context.clients(out)):
        return None
    if (points := polarization.as_points(out)) is None:
        return None
    return Fired(
        [sqdist(*points).astype(out.dtype)],
        "the distances are computed from differences, which keeps their digits",
        points,
    )


@rule("pairwise", tracks=[PairPolynomial], stages=[Stage.MODEL])
def factor_lengthscale(node: Apply, context: Context) -> Outcome:
    """sqdist(data / scale) -> sqdist(data) / scale², of which the distances are computed once"""
    if (new := lengthscales.factored_out(node, context)) is None:
        return None
    return Fired([new])


@rule("pairwise", tracks=[Elemwise, Eye], stages=_UNFOLDED)
def hold_constants(node: Apply, context: Context) -> Outcome:
    """a[:, None] - b -> the same, but not to be folded into a large constant just yet"""
    if isinstance(node.op, HeldEye) or not should_hold(node, context):
        return None
    if isinstance(node.op, Eye):
        return Fired([HeldEye(node.op.dtype)(*node.inputs)])
    return Fired([node.op(*(Held()(x) if varying_axes(x) else x for x in node.inputs))])


@rule("pairwise", tracks=[Held, HeldEye], stages=[Stage.CANONICAL], suits_gpu=True)
def release_constants(node: Apply, context: Context) -> Outcome:
    """Undoes `hold_constants`. Nothing folds constants between here and `fuse_pairs`."""
    return Fired(node.op.decompose(*node.inputs))


@rule("pairwise", tracks=[PairPolynomial], stages=[Stage.CANONICAL])
def open_distances(node: Apply, context: Context) -> Outcome:
    """sqdist(x, y) -> ((x[:, None] - y[None]) ** 2).sum(-1), to be fused with what uses it"""
    if not context.runs("fuse_pairs"):
        return None
    layout = node.op.layout(node.inputs)
    n, m, features = (layout.length(layout.shapes, axis, layout.summands[0]) for axis in "ijk")
    if context.backend is Backend.JAX and features == 1 and n and m and n * m < costs.HUGE:
        return None  # spelled out, the gradient of a one-dimensional GP is slower there
    return Fired(node.op.decompose(*node.inputs))


def _is_large(formula: PairFormula) -> bool:
    size = size_of(formula, "".join(formula.lengths))
    return size is None or size >= costs.MIN_WORK


def _inline_any(pairs: PairAnalysis, context: Context) -> Fired | None:
    for node in pairs.order:
        if not isinstance(node.op, OPAQUE):
            continue
        formulas = filter(None, (pairs.candidates.get(unflattened(x)) for x in node.inputs))
        wanted = any(_is_large(formula) or has_features(formula.term) for formula in formulas)
        if wanted and (new := inlined(node, pairs.candidates.get, context)):
            return Fired(list(new.values()), replaces=list(new))
    return None


@graph_rule("pairwise", Stage.BEFORE_BLAS, suits_gpu=True)
def fuse_pairs(context: Context) -> Iterator[tuple[Variable, Fired | Declined]]:
    """f(x[:, None], y[None]).sum(axis) -> a loop over tiles, which stores no more than it must"""
    # XLA would compute the masked pairs too, and reads stored differences faster than it subtracts.
    is_native = context.backend is not Backend.JAX
    operands, version = Operands(recovers_points=is_native), -1
    refusals: list[tuple[Variable, Declined]] = []
    while version != context.version and (sites := _matrices(context.fgraph)):
        version, refusals = context.version, []
        pairs = PairAnalysis(context, operands, packs=is_native)
        if not context.fits_gpu and (fired := _inline_any(pairs, context)):
            yield sites[0], fired
        for site in sites:
            if context.version != version:
                break
            outcome = _fused(site, pairs, context)
            if isinstance(outcome, Fired):
                yield site, outcome
            elif outcome:
                refusals.append((site, outcome))
    yield from (refusal for refusal in refusals if refusal[0] in context.fgraph.variables)


@graph_rule("pairwise", Stage.BEFORE_BLAS)
def fuse_batches(context: Context) -> Iterator[tuple[Variable, Fired | Declined]]:
    """f(x[:, :, None], y[:, None]).sum(-1) -> the loop of `fuse_pairs`, for each set of a batch"""
    sites = [
        node.outputs[0]
        for node in context.fgraph.toposort()
        if batches.broadcasts_to_four_axes(node)
    ]
    if not sites or not context.runs("fuse_pairs"):
        return
    batch = batches.Batch(context.fgraph)
    # On other backends, stock's `Blockwise` raises on an empty batch.
    needs_length = context.backend not in (Backend.NUMBA, Backend.JAX)
    if not batch.results or (needs_length and batch.may_be_empty()):
        unknown = "its length" if batch.results else "the size of its sets"
        reason = f"a batch of pairs is built with its features: {unknown} is unknown"
        yield sites[0], Declined(reason, "give the points static shapes", sites[:1])
        return
    inner, message = Context(batch.graph, context.stage, context.backend), None
    for _, outcome in fuse_pairs.transform(inner):
        if isinstance(outcome, Fired):
            batch.graph.replace_all(zip(outcome.replaces or (), outcome.outputs, strict=True))
            inner.version += 1
            message = outcome.message or message
    if message and not any(len(varying_axes(x)) > 2 for x in batch.graph.outputs):
        new, message = batch.replacements(), f"for each set of a batch, {message}"
        before = static_bytes(sites[0])
        yield sites[0], Fired(list(new.values()), message, sites[:1], before, None, list(new))


def _matrices(fgraph: FunctionGraph) -> list[Variable]:
    nodes = (node for node in fgraph.toposort() if isinstance(node.op, Elemwise | CAReduce | Dot))
    return [x for x, *rest in (n.outputs for n in nodes) if not rest and len(varying_axes(x)) > 1]


def _fused(out: Variable, pairs: PairAnalysis, context: Context) -> Outcome:
    if client := pairs.needed_whole.get(out):
        user = f"{op_name(client.op)} needs it whole"
        return Declined(
            f"an array of all pairs and features is built: {user}",
            "sum over the features first, or index the points before subtracting them",
            [out],
        )
    if out not in pairs.formulas or out in pairs.judged:
        return None
    region = PairRegion(pairs, out)
    pairs.judged.update(region.members)
    if not region.live_outs or not (verdict := _gains(region, context)):
        return None
    largest = max(region.members, key=lambda x: (len(varying_axes(x)), static_bytes(x) or 0))
    if isinstance(verdict, Declined):
        return Declined(verdict.reason, verdict.remedy, [largest])
    latest_first = sorted(region.members, key=lambda x: -pairs.places[x.owner])
    # The loop's operands are reshaped, which would keep stock from joining `exp(a) * exp(b)` there.
    above = (x for x in ancestors(latest_first) if x not in region.members)
    products = [x for x in above if isinstance(scalar_op_of(x), ps.Mul)]
    if stable := (
        late_stabilisations(context.fgraph, latest_first)
        or late_stabilisations(context.fgraph, products)
    ):
        return Fired(list(stable.values()), replaces=list(stable))
    new = region.replacements(is_native=context.backend is not Backend.JAX)
    stored = [live_out.variable for live_out in region.live_outs if live_out.is_stored]
    passes = len({live_out.level for live_out in region.live_outs})
    message = f"all pairs are visited in {passes} vectorised loop{'s' if passes > 1 else ''}, "
    if stored:
        users = {op_name(c.op) for x in stored for c in pairs.stored(x)}
        message += f"and a matrix is stored for {', '.join(sorted(users))}"
    else:
        message += "and no matrix is stored"
    sizes = [static_bytes(x) for x in new]
    after = None if None in sizes else sum(filter(None, sizes))
    return Fired(list(new.values()), message, [largest], static_bytes(largest), after, list(new))


def _known_size(region: PairRegion, axes: str) -> int:
    """The size along `axes`, from any formula that knows it. An unknown size counts as huge."""
    sizes = (size_of(formula, axes) for formula in region.formulas)
    return max((size for size in sizes if size is not None), default=costs.HUGE)


def _suits_flat_loops(region: PairRegion) -> bool:
    """Whether tiles would gain less than one kernel with the rest of the graph does."""
    rows, columns = (_known_size(region, axis) for axis in "ij")
    if max(rows, columns) >= costs.HUGE or any(f.runs is not None for f in region.formulas):
        return False
    is_few = rows * columns < costs.MIN_TILED_PAIRS
    return (is_few and not region.skips_pairs) or min(rows, columns) <= SHORT


def _gains(region: PairRegion, context: Context) -> bool | Declined:
    if not any(x.dtype in FLOATS for x in region.members):
        return False
    if region.hides_pairs and any(t.op in (DIV, LOG, POW) for t in region.terms):
        return True  # at any size, as the loop avoids stock's NaN
    if context.fits_gpu:
        return False
    pairs = _known_size(region, "ij")
    if any("k" in term.axes for term in region.terms):
        work = _known_size(region, "ijk")
        enough = work >= costs.MIN_WORK * (1 if pairs >= costs.MIN_PAIRS else 16)
        return (enough and pairs >= costs.FEWEST_PAIRS) or Declined(
            "there are too few pairs for a fused loop to be faster"
        )
    backend, stores_nothing = context.backend, not region.touches_matrices
    if context.is_native and context.runs("fuse_loops") and _suits_flat_loops(region):
        return False
    if backend is Backend.JAX:
        return stores_nothing and pairs >= costs.MIN_JAX_PAIRS
    if any(term.op in costs.VECTOR_CALLS for term in region.terms):
        return pairs >= costs.MIN_WORK
    return stores_nothing and pairs >= (
        costs.MIN_NUMBA_PAIRS if backend is Backend.NUMBA else costs.MIN_WORK
    )


RULES = [
    exact_distances,
    factor_lengthscale,
    hold_constants,
    release_constants,
    open_distances,
    fuse_batches,
    fuse_pairs,
]

"""Computations over all pairs run as fused loops, and `pm.gp` gets exact distances."""

import pytensor.scalar as ps
from pytensor.graph.basic import Apply
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Eye
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.pairwise import costs, polarization
from pytensor_fastpath.pairwise.functions import sqdist
from pytensor_fastpath.pairwise.holding import Held, HeldEye, should_hold
from pytensor_fastpath.pairwise.opening import OPAQUE, literal_polynomial, opened
from pytensor_fastpath.pairwise.operands import Operands, View, size_of
from pytensor_fastpath.pairwise.ops import PairPolynomial
from pytensor_fastpath.pairwise.plan import Region
from pytensor_fastpath.pairwise.terms import has_features
from pytensor_fastpath.pairwise.views import Reading
from pytensor_fastpath.patterns import op_name, scalar_op_of, static_bytes, varying_axes
from pytensor_fastpath.remarks import Declined, Fired, Outcome
from pytensor_fastpath.rule import Backend, Context, Stage, rule
from pytensor_fastpath.stabilising import late_stabilisations

_UNFOLDED = (Stage.MODEL, Stage.EARLY)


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


@rule("pairwise", tracks=[Elemwise, Eye], stages=_UNFOLDED)
def hold_constants(node: Apply, context: Context) -> Outcome:
    """a[:, None] - b -> the same, but not to be folded into a large constant just yet"""
    if isinstance(node.op, HeldEye) or not should_hold(node, context):
        return None
    if isinstance(node.op, Eye):
        return Fired([HeldEye(node.op.dtype)(*node.inputs)])
    return Fired([node.op(*(Held()(x) if varying_axes(x) else x for x in node.inputs))])


@rule("pairwise", tracks=[Held, HeldEye], stages=[Stage.LATE])
def release_constants(node: Apply, context: Context) -> Outcome:
    """Undo the above. Nothing folds constants between here and `fuse_pairs`."""
    return Fired(node.inputs if isinstance(node.op, Held) else [Eye(node.op.dtype)(*node.inputs)])


@rule("pairwise", tracks=[PairPolynomial], stages=[Stage.LATE])
def open_distances(node: Apply, context: Context) -> Outcome:
    """sqdist(x, y) -> ((x[:, None] - y[None]) ** 2).sum(-1), to be fused with what uses it"""
    if not context.runs("fuse_pairs"):
        return None
    layout = node.op.layout(node.inputs)
    n, m, features = (layout.length(layout.shapes, axis, layout.summands[0]) for axis in "ijk")
    if context.backend is Backend.JAX and features == 1 and n and m and n * m < costs.HUGE:
        return None  # spelled out, the gradient of a one-dimensional GP is slower there
    return Fired([literal_polynomial(node)])


def _reading(context: Context) -> Reading:
    operands = context.memo.setdefault(Operands, Operands())
    packs = context.backend is not Backend.JAX  # which would compute the masked pairs too
    if context.memo.get(Reading, (None, None))[0] != context.version:
        context.memo[Reading] = context.version, Reading(context, operands, packs)
    return context.memo[Reading][1]


def _is_large(view: View) -> bool:
    size = size_of(view, "".join(view.lengths))
    return size is None or size >= costs.MIN_WORK


def _open_any(reading: Reading, context: Context) -> Fired | None:
    for node in reading.order:
        if not isinstance(node.op, OPAQUE):
            continue
        views = filter(None, map(reading.candidates.get, node.inputs))
        wanted = any(_is_large(view) or has_features(view.term) for view in views)
        if wanted and (new := opened(node, reading.candidates.get, context)):
            return Fired(list(new.values()), replaces=list(new))
    return None


@rule("pairwise", tracks=[Elemwise, CAReduce, Dot], stages=[Stage.FUSION], repeats=True)
def fuse_pairs(node: Apply, context: Context) -> Outcome:
    """f(x[:, None], y[None]).sum(axis) -> a loop over tiles, which stores no more than it must"""
    out = node.outputs[0]
    if len(varying_axes(out)) < 2:
        return None
    is_new = context.memo.get(Reading, (None,))[0] != context.version
    reading = _reading(context)
    if is_new and (fired := _open_any(reading, context)):
        return fired
    if client := reading.needed_whole.get(out):
        user = f"{op_name(client.op)} needs it whole"
        return Declined(
            f"an array of all pairs and features is built: {user}",
            "sum over the features first, or index the points before subtracting them",
            [out],
        )
    if out not in reading.views or out in reading.judged:
        return None
    region = Region(reading, out)
    reading.judged.update(region.members)
    if not region.exits or not (verdict := _gains(region, context.backend)):
        return None
    largest = max(region.members, key=lambda x: (len(varying_axes(x)), static_bytes(x) or 0))
    if isinstance(verdict, Declined):
        return Declined(verdict.reason, verdict.remedy, [largest])
    latest_first = sorted(region.members, key=lambda x: -reading.places[x.owner])
    # The loop's operands are reshaped, which would keep stock from joining `exp(a) * exp(b)` there.
    above = (x for x in ancestors(latest_first) if x not in region.members)
    products = [x for x in above if isinstance(scalar_op_of(x), ps.Mul)]
    if stable := (
        late_stabilisations(context.fgraph, latest_first)
        or late_stabilisations(context.fgraph, products)
    ):
        return Fired(list(stable.values()), replaces=list(stable))
    new = region.replacements(is_native=context.backend is not Backend.JAX)
    stored = [exit.variable for exit in region.exits if exit.is_stored]
    passes = len({exit.level for exit in region.exits})
    message = f"all pairs are visited in {passes} vectorised loop{'s' * (passes > 1)}, "
    if stored:
        users = {op_name(c.op) for x in stored for c in reading.stored(x)}
        message += f"and a matrix is stored for {', '.join(sorted(users))}"
    else:
        message += "and no matrix is stored"
    sizes = [static_bytes(x) for x in new]
    after = None if None in sizes else sum(filter(None, sizes))
    return Fired(list(new.values()), message, [largest], static_bytes(largest), after, list(new))


def _known_size(region: Region, axes: str) -> int:
    """From whichever variable's type gives it. An unknown one is taken to be huge."""
    sizes = (size_of(view, axes) for view in region.views)
    return max((size for size in sizes if size is not None), default=costs.HUGE)


def _gains(region: Region, backend: Backend | None) -> bool | Declined:
    if not any(x.dtype in FLOATS for x in region.members):
        return False
    if region.hides_pairs and any(t.op in ("div", "log", "pow") for t in region.terms):
        return True  # for the right value
    pairs = _known_size(region, "ij")
    if any("k" in term.axes for term in region.terms):
        work = _known_size(region, "ijk")
        enough = work >= costs.MIN_WORK * (1 if pairs >= costs.MIN_PAIRS else 16)
        return (enough and pairs >= costs.FEWEST_PAIRS) or Declined(
            "there are too few pairs for a fused loop to be faster"
        )
    stores_nothing = not region.touches_matrices
    if backend is Backend.JAX:
        return stores_nothing and pairs >= costs.MIN_JAX_PAIRS
    if any(term.op in costs.VECTOR_CALLS for term in region.terms):
        return pairs >= costs.MIN_WORK
    return stores_nothing and pairs >= (
        costs.MIN_NUMBA_PAIRS if backend is Backend.NUMBA else costs.MIN_WORK
    )


RULES = [exact_distances, hold_constants, release_constants, open_distances, fuse_pairs]

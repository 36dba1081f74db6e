"""The pairwise Ops in JAX. Tiles are recomputed in reverse mode, so its memory is linear too."""

from collections.abc import Callable
from copy import copy
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.compiler.ir import readings
from pytensor_fastpath.ops import devices
from pytensor_fastpath.ops.jax_forms import at_full_precision
from pytensor_fastpath.rewrites.pairwise import algebra, costs, evaluate
from pytensor_fastpath.rewrites.pairwise.evaluate import is_by_row
from pytensor_fastpath.rewrites.pairwise.factored import PowerProduct, by_arrays
from pytensor_fastpath.rewrites.pairwise.layout import Layout
from pytensor_fastpath.rewrites.pairwise.ops import PairMap
from pytensor_fastpath.rewrites.pairwise.values import (
    ADD,
    CONDITIONS,
    DIV,
    IDENTITIES,
    MUL,
    OVER_FEATURES,
    PACKED,
    PAIR,
    POW,
    RUNS,
    SQR,
    SUB,
    SWITCH,
    PairValue,
    Target,
    walk,
)

_PAIRS_A_TILE = 2**18
# On a GPU each tile costs a launch, and there is no cache to stay in. So a tile is as large as the
# memory allows, if a pair takes this many bytes.
_BYTES_A_PAIR = 32
# XLA vectorises sums written out as additions, and is several times slower at reducing an axis.
_UNROLLED = 16
# Each masked branch is computed afresh. Further ones are differentiated as in stock.
_MAX_MASKS = 16
_PRODUCTS = (MUL, SQR, DIV)
_ARITHMETIC = (*_PRODUCTS, ADD, SUB)


def _frozen_unless(condition: Any, x: Any) -> Any:
    return jnp.where(condition, x, jax.lax.stop_gradient(x))


def _rounded(x: Any) -> Any:
    """Forces `x` to be rounded, as XLA might fuse a multiply-add in one pass and not in another."""
    return jnp.where(x == x, x, jnp.nan)


def _power_by_root(x: Any, p: float) -> Any:
    """XLA's power is not vectorised. It takes -0 as 0 and -inf as inf, unlike a root."""
    x = jnp.where((x == 0) | (x == -jnp.inf), abs(x), x)
    return x ** int(p) * jnp.sqrt(x) if p > 0 else x ** int(p) / jnp.sqrt(x)


def _may_fuse(term: PairValue) -> bool:
    return term.op not in _ARITHMETIC and term.value is None


def _is_operand(term: PairValue) -> bool:
    return "k" not in term.axes or not term.args


class _Tile(evaluate.RowBlock):
    """`where` hides a NaN from the value, but not from JAX's derivative. So the operands of a
    masked branch pass no gradient outside the mask."""

    xp = jnp
    functions = readings.in_jax()
    mask: Any = None
    unmasked: "_Tile"
    is_whole = False  # XLA gets all pairs and features at once, as in stock
    masks: list[PairValue]  # the masks that have a tile; all those tiles share this list

    @property
    def wide(self) -> Any:
        return jax.dtypes.canonicalize_dtype(np.float64)

    def compute(self, term: PairValue, k: int | None) -> Any:
        if self.mask is not None and (term.op in (*OVER_FEATURES, *CONDITIONS) or not term.args):
            value = self.unmasked.value(term, k)
            return (
                _frozen_unless(self.mask, value) if term.leaf or term.op in OVER_FEATURES else value
            )
        if term.op == SWITCH and term.args[0].axes == PAIR:
            condition = self.value(term.args[0])
            a, b = term.args[1:]
            if b.value is not None:
                return jnp.where(
                    condition, self._within(condition, term.args[0]).value(a, k), self.value(b)
                )
            if a.value is not None:
                return jnp.where(
                    condition, self.value(a), self._within(~condition, term).value(b, k)
                )
        value = super().compute(term, k)
        if term.op in OVER_FEATURES and algebra.vanishes_on_diagonal(self.layout.by_variable(term)):
            return _frozen_unless(self.value(algebra.OFF_DIAGONAL), value)
        return value

    def apply(self, term: PairValue, args: list[Any]) -> Any:
        if term.op == POW and (p := term.args[1].value) in (-2.5, -1.5, 1.5, 2.5):
            value = _power_by_root(args[0], p)
            return _rounded(value) if term in self.layout.compared else value
        if term not in self.layout.compared or term.op in CONDITIONS:
            return super().apply(term, args)
        # Any operand may end in a product, even one from outside or in a library's function.
        operands = zip(term.args, args, strict=True)
        args = [
            _rounded(x) if term.op in _ARITHMETIC and _may_fuse(arg) else x for arg, x in operands
        ]
        value = super().apply(term, args)
        return _rounded(value) if term.op in _PRODUCTS else value

    def over_features(self, summand: PairValue, reduction: str) -> Any:
        if self.layout.unrolled(summand):
            return super().over_features(summand, reduction)
        return self._contracted(summand, "k", reduction)

    def keeping_features(self, target: Target) -> Any:
        sums = self._contracted(target.term, "i" if "j" in target.kept else "j", "sum")
        return sums.sum(0, dtype=self.wide) if target.kept == "k" else sums

    def _contracted(self, summand: PairValue, axis: str, reduction: str) -> Any:
        """Reduce one axis of three. The other two remain, in order."""
        features = self.layout.length([x.shape for x in self.inputs], "k", summand)
        lengths = dict(zip("ijk", (*self.shape, features), strict=True))
        rest, parts = "ijk".replace(axis, ""), walk([summand], stop=_is_operand)

        def operands(order: str) -> dict[int, Any]:
            arrays = {n: jnp.asarray(self.value(t)) for n, t in enumerate(parts) if _is_operand(t)}
            return {
                n: x.reshape((1,) * (3 - x.ndim) + x.shape).transpose(list(map("kij".index, order)))
                for n, x in arrays.items()
            }

        def summand_at(entries: dict[int, Any], apply: Callable[..., Any] = self.apply) -> Any:
            values: dict[PairValue, Any] = {}
            for n, term in enumerate(parts):
                values[term] = (
                    entries[n] if n in entries else apply(term, [values[a] for a in term.args])
                )
            return values[summand]

        if self.is_whole and features:
            # The shorter side goes first, so that every pass has the same code and the same bits.
            order = "ijk" if lengths["i"] <= lengths["j"] else "jik"
            whole = summand_at(operands(order), partial(evaluate.RowBlock.apply, self))
            whole = jnp.broadcast_to(whole, [lengths[a] for a in order])
            reduced = getattr(whole, reduction)(order.index(axis))
            return reduced if order.replace(axis, "") == rest else reduced.T

        fixed: dict[int, Any] = {}
        stepped: dict[int, Any] = {}
        for n, value in operands(axis + rest).items():
            varies = axis in parts[n].axes and len(value) == lengths[axis]
            (stepped if varies else fixed)[n] = value if varies else value[0]

        def take_in(total: Any, chunk: dict[int, Any], count: int) -> Any:
            terms = (summand_at(fixed | {n: x[u] for n, x in chunk.items()}) for u in range(count))
            combine = jnp.add if reduction == "sum" else jnp.maximum
            return combine(total, reduce(combine, terms).astype(total.dtype)) if count else total

        total = jnp.full([lengths[a] for a in rest], IDENTITIES[reduction], self.wide)
        chunks, spare = divmod(lengths[axis], _UNROLLED)
        total = take_in(total, {n: x[chunks * _UNROLLED :] for n, x in stepped.items()}, spare)
        stacks = {
            n: x[: chunks * _UNROLLED].reshape(chunks, _UNROLLED, *x.shape[1:])
            for n, x in stepped.items()
        }
        step = jax.checkpoint(
            lambda so_far, chunk: (take_in(so_far, chunk, _UNROLLED), None), prevent_cse=False
        )
        return jax.lax.scan(step, total, stacks, length=chunks)[0].astype(self.dtype)

    def _within(self, mask: Any, key: PairValue) -> "_Tile":
        if key not in self.values and len(self.masks) >= _MAX_MASKS:
            return self
        if key not in self.values:
            self.masks.append(key)
            inner = self.values[key] = copy(self)
            inner.values = {}
            inner.unmasked = self if self.mask is None else self.unmasked
            inner.mask = mask if self.mask is None else mask & self.mask
        return self.values[key]


def _by_tiles(layout: Layout, inputs: list[Any]) -> list[Any]:
    dtype = jax.dtypes.canonicalize_dtype(layout.dtype)
    n, m = (layout.length([x.shape for x in inputs], axis) for axis in "ij")
    is_whole, pairs = min(n, m) < costs.JAX_FEW_ROWS, _PAIRS_A_TILE
    if devices.is_gpu():
        features = (
            x.shape[axes.index("k")]
            for x, axes in zip(inputs, layout.axes, strict=False)
            if "k" in axes
        )
        is_whole |= n * m * max(features, default=1) * dtype.itemsize <= devices.most_bytes()
        pairs = devices.most_bytes() // _BYTES_A_PAIR
    step = n if is_whole else _rows_a_tile(n, max(1, pairs // m))
    across = {
        place: target for place, target in enumerate(layout.targets) if not is_by_row(target.kept)
    }

    def tile(start: Any, count: int) -> list[Any]:
        sliced = [
            jax.lax.dynamic_slice_in_dim(x, start, count) if is_by_row(axes) else x
            for x, axes in zip(inputs, layout.axes, strict=False)
        ]
        values = _Tile(layout, sliced, start + jnp.arange(count), dtype)
        values.is_whole, values.masks = is_whole, []
        return [values.result(target) for target in layout.targets]

    def advance(totals: dict[int, Any], start: Any) -> tuple[dict[int, Any], list[Any]]:
        results = jax.checkpoint(tile, static_argnums=1, prevent_cse=False)(start, step)
        totals = {
            p: evaluate.combined(jnp, target, totals[p], results[p]) for p, target in across.items()
        }
        return totals, [None if place in across else x for place, x in enumerate(results)]

    if n <= step:
        return tile(0, n)
    whole = n - n % step
    rest = tile(whole, n % step)
    totals, stacks = jax.lax.scan(advance, {p: rest[p] for p in across}, np.arange(0, whole, step))
    return [
        totals[p] if p in across else jnp.concatenate([stacks[p].reshape(whole, *x.shape[1:]), x])
        for p, x in enumerate(rest)
    ]


def _rows_a_tile(n: int, most: int) -> int:
    """A divisor of `n` if one is near, which spares a last, shorter tile."""
    return next((rows for rows in range(most, most // 2, -1) if n % rows == 0), most)


@jax_funcify.register(PairMap)
def _pair_map(op: PairMap, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    layout = op.layout(node.inputs)

    def pair_map(*inputs: Any) -> Any:
        arrays = [jnp.asarray(x) for x in inputs]
        if RUNS in layout.axes:
            arrays[-1] = node.inputs[-1].data
        arrays, mask = evaluate.unpacked(layout, arrays)
        results = [
            (x[mask] if target.kept == PACKED else x).astype(
                jax.dtypes.canonicalize_dtype(target.dtype)
            )
            for target, x in zip(layout.targets, _by_tiles(layout, arrays), strict=True)
        ]
        return tuple(results) if len(results) > 1 else results[0]

    return pair_map


@jax_funcify.register(PowerProduct)
def _power_product(op: PowerProduct, **kwargs: Any) -> Callable[..., Any]:
    return at_full_precision(lambda x, y: by_arrays(jnp, jax.lax.cond, jax.lax.map, x, y, op.power))

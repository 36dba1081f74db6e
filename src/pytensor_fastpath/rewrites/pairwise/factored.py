"""Sums over features that are matrix products: `(x[:, None] * y[None]) ** p`, summed."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.compiler.library.products import matmul_into
from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise
from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    check_signals,
    flat,
    result,
    simd_range,
)
from pytensor_fastpath.graphs.walks import Walk, each, walked
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.rewrites.pairwise import costs, layout
from pytensor_fastpath.rewrites.pairwise.graphs import arranged
from pytensor_fastpath.rewrites.pairwise.values import FEATURE_SUM, MUL, SQR, PairValue

MISMATCH = layout.MISMATCH.format("features")
_MAX_FACTORS, _MAX_POWER = 8, 64
# BLAS takes this many multiplications in well under a second. Ctrl-C is seen between its calls.
UNINTERRUPTED = 2**31


class PowerParams(KernelParams):
    dtype: Any
    power: int
    least: float  # from `least` to `most`, a magnitude's power is a normal number
    most: float


def _safe_magnitudes(dtype: Any, power: int) -> tuple[float, float]:
    limits = np.finfo(dtype)
    return 2 * float(limits.tiny) ** (1 / power), float(limits.max) ** (1 / power) / 2


def _raised(value: Any) -> Any:
    power = value
    for _ in range(PowerParams.power - 1):
        power *= value
    return power


def _is_safe(entries: Array) -> bool:
    unsafe = np.int64(0)
    for n in simd_range(entries.size):
        size = abs(entries[n])
        unsafe |= np.int64(
            (size != 0) & (not (size >= PowerParams.least and size <= PowerParams.most))
        )
    return unsafe == 0


def _powers(x: Array) -> Array:
    source = flat(x)
    out = np.empty(source.size, PowerParams.dtype)
    for n in simd_range(source.size):
        out[n] = _raised(source[n])
    return out.reshape(x.shape)


def _product(x: Array, y: Array, out: Array) -> None:
    step = max(UNINTERRUPTED // max(y.size, 1), 1)
    for first in range(0, x.shape[0], step):
        check_signals()
        stop = min(first + step, x.shape[0])
        matmul_into(x[first:stop], y.T, out[first:stop])


def power_product(x: Array, y: Array) -> None:
    if x.shape[1] != y.shape[1]:
        raise ValueError(MISMATCH)
    out = result(0, (x.shape[0], y.shape[0]))
    if _is_safe(flat(x)) and _is_safe(flat(y)):
        return _product(_powers(x), _powers(y), out)
    for i in range(x.shape[0]):
        check_signals()
        for j in range(y.shape[0]):
            total = np.float64(0)
            for k in range(x.shape[1]):
                total += _raised(x[i, k] * y[j, k])
            out[i, j] = total


def by_arrays(
    xp: Any, choose: Callable[..., Any], by_row: Callable[..., Any], x: Any, y: Any, power: int
) -> Any:
    if x.shape[1] != y.shape[1]:
        raise ValueError(MISMATCH)
    least, most = _safe_magnitudes(x.dtype, power)
    safe = [((z == 0) | ((abs(z) >= least) & (abs(z) <= most))).all() for z in (x, y)]
    return choose(
        safe[0] & safe[1],
        lambda: x**power @ (y**power).T,
        lambda: by_row(lambda row: ((row * y) ** power).sum(1), x).reshape(len(x), len(y)),
    )


class PowerProduct(NativeOp):
    """`x**power @ (y**power).T`. If a power would over- or underflow, it multiplies first."""

    __props__ = ("power",)

    def __init__(self, power: int) -> None:
        self.power = power

    def make_node(self, x: Variable, y: Variable) -> Apply:
        shape = x.type.shape[0], y.type.shape[0]
        return Apply(self, [x, y], [pt.tensor(dtype=x.dtype, shape=shape)])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [(shapes[0][0], shapes[1][0])]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        def by_row(function: Callable[[Any], Any], rows: Any) -> Any:
            return np.array([function(row) for row in rows], rows.dtype)

        x, y = inputs
        outputs[0][0] = by_arrays(np, lambda c, a, b: a() if c else b(), by_row, x, y, self.power)

    def source(self, node: Apply) -> KernelSource:
        dtype = np.dtype(node.inputs[0].dtype)
        least, most = _safe_magnitudes(dtype, self.power)
        return specialise(power_product, dtype=dtype, power=self.power, least=least, most=most)


def _as_power(term: PairValue) -> Walk[tuple[PairValue, int]]:
    if term.op == SQR:
        base, power = yield (term.args[0],)
        return base, 2 * power
    if term.op == MUL:
        (base, power), (other, more) = yield from each(term.args)
        if base is other:
            return base, power + more
    return term, 1


def _factors(term: PairValue) -> Walk[list[PairValue]]:
    if term.op != MUL:
        return [term]
    left, right = yield from each(term.args)
    return left + right if len(left + right) <= _MAX_FACTORS else [term]


def as_matrix_product(term: PairValue, dtype: str) -> Variable | None:
    """The matrix that `term` stands for, if BLAS can compute it."""
    if term.op != FEATURE_SUM:
        return None
    base, power = walked(_as_power, term.args[0])
    factors = walked(_factors, base)
    if power > _MAX_POWER:
        return None
    if not all(f.leaf and f.leaf.axes in ("ik", "ki", "jk", "kj", "k") for f in factors):
        return None
    sides = []
    for axes, side in (
        ("ik", [f for f in factors if "j" not in f.axes]),
        ("jk", [f for f in factors if "j" in f.axes]),
    ):
        if not any(axes[0] in factor.axes for factor in side):
            return None
        sides.append(reduce(pt.mul, (arranged(f.leaf, axes).astype(dtype) for f in side)))
    x, y = sides
    if any(
        n is not None and n < costs.MIN_FEATURES_FOR_BLAS
        for n in (x.type.shape[1], y.type.shape[1])
    ):
        return None
    return pt.dot(x, y.T) if power == 1 else PowerProduct(power)(x, y)

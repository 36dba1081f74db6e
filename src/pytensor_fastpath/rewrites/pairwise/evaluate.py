"""Evaluates a formula on whole arrays, a tile of rows at a time, with NumPy or with JAX."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import readings
from pytensor_fastpath.rewrites.pairwise.layout import MISMATCH, Layout
from pytensor_fastpath.rewrites.pairwise.values import (
    FEATURE_SUM,
    IDENTITIES,
    NUMBER,
    OVER_FEATURES,
    PACKED,
    RUNS,
    PairValue,
    Target,
)

# About this many values of the largest term are alive at once.
_NUMPY_TILE = 2**18


class RowBlock:
    """The values of terms for some rows. Axes are i and j, after k if the term has one.

    A feature given by number is taken alone, so that few features make no array of three axes.
    """

    xp: Any = np
    functions = readings.in_numpy()

    def __init__(self, layout: Layout, inputs: Sequence[Any], rows: Any, dtype: Any) -> None:
        self.layout, self.inputs, self.rows, self.dtype = layout, inputs, rows, dtype
        self.shape = len(rows), layout.length([x.shape for x in inputs], "j")
        self.values: dict[Any, Any] = {}

    def value(self, term: PairValue, k: int | None = None) -> Any:
        key = term, k if "k" in term.axes else None
        if key not in self.values:
            self.values[key] = self.compute(*key)
        return self.values[key]

    def compute(self, term: PairValue, k: int | None) -> Any:
        xp = self.xp
        if term.value is not None:
            return xp.asarray(term.value, self.dtype)
        if isinstance(term.op, o.Ramp):
            index = self.rows[:, None] if "i" in term.axes else np.arange(self.shape[1])
            return index.astype(self.dtype)
        if term.leaf:
            return self.operand(term.leaf.source, term.leaf.axes.replace(PACKED, "ij"), k)
        if term.op in OVER_FEATURES:
            return self.over_features(term.args[0], "sum" if term.op == FEATURE_SUM else "max")
        return self.apply(term, [self.value(arg, k) for arg in term.args])

    def apply(self, term: PairValue, args: list[Any]) -> Any:
        assert isinstance(term.op, o.Map)
        if term.op == NUMBER:
            return args[0].astype(self.dtype)
        return self.functions[str(term.op.function)](*args)

    def operand(self, n: int, axes: str, k: int | None) -> Any:
        x = self.inputs[n].astype(self.dtype)
        if "k" in axes:
            x = x.T if k is None else x[..., k]
        return x[(..., *(slice(None) if axis in axes else None for axis in "ij"))]

    def over_features(self, summand: PairValue, reduction: str) -> Any:
        if count := self.layout.unrolled(summand):
            total = self.value(summand, 0)
            for k in range(1, count):
                total = self.functions["add" if reduction == "sum" else "maximum"](
                    total, self.value(summand, k)
                )
            return total
        values = self.value(summand)
        return (
            values.sum(0, dtype=self.wide).astype(self.dtype)
            if reduction == "sum"
            else values.max(0)
        )

    @property
    def wide(self) -> Any:
        return np.float64

    def result(self, target: Target) -> Any:
        if "k" in target.kept and (count := self.layout.unrolled(target.term)):
            return self.xp.stack(
                [self._reduced(target, self.value(target.term, k)) for k in range(count)], -1
            )
        return (
            self.keeping_features(target)
            if "k" in target.kept
            else self._reduced(target, self.value(target.term))
        )

    def keeping_features(self, target: Target) -> Any:
        return self._reduced(target, self.value(target.term)).T

    def _reduced(self, target: Target, values: Any) -> Any:
        values = self.xp.broadcast_to(values, (*values.shape[:-2], *self.shape))
        if target.is_stored:
            return values
        axes = tuple(place for place, axis in ((-2, "i"), (-1, "j")) if axis not in target.kept)
        if target.reduction == "sum":
            return values.sum(axes, dtype=self.wide)
        return getattr(values, target.reduction)(axes, initial=IDENTITIES[target.reduction])


def in_runs(runs: Any, columns: int) -> Any:
    return (runs[:, :1] <= np.arange(columns)) & (np.arange(columns) < runs[:, 1:])


def unpacked(layout: Layout, inputs: Sequence[Any]) -> tuple[list[Any], Any]:
    """The inputs with packed vectors scattered into matrices, and the mask of the runs, if any."""
    layout.check([x.shape for x in inputs])
    if RUNS not in layout.axes:
        return list(inputs), None
    mask = in_runs(inputs[-1], layout.length([x.shape for x in inputs], "j"))
    if any(
        axes == PACKED and len(x) != mask.sum() for x, axes in zip(inputs, layout.axes, strict=True)
    ):
        raise ValueError(MISMATCH.format("pairs"))
    places = np.maximum(mask.cumsum().reshape(mask.shape) - 1, 0)
    return [
        x[places] if axes == PACKED else x
        for x, axes in zip(inputs[:-1], layout.axes, strict=False)
    ], mask


def is_by_row(axes: str) -> bool:
    return "i" in axes or axes == PACKED


def _row_size(layout: Layout, inputs: Sequence[Any]) -> int:
    """The number of values of the largest term in one row."""
    shapes = [x.shape for x in inputs]
    features = [layout.length(shapes, "k", s) for s in layout.summands if not layout.unrolled(s)]
    return max(1, layout.length(shapes, "j") * max(features, default=1))


def by_numpy(layout: Layout, inputs: Sequence[Any]) -> list[Any]:
    inputs, mask = unpacked(layout, inputs)
    n = layout.length([x.shape for x in inputs], "i")
    step = ceil(_NUMPY_TILE / _row_size(layout, inputs))
    pieces: list[list[Any]] = [[] for _ in layout.targets]
    for start in range(0, max(n, 1), step):
        rows = np.arange(start, min(start + step, n))
        sliced = [
            x[rows] if is_by_row(axes) else x for x, axes in zip(inputs, layout.axes, strict=False)
        ]
        tile = RowBlock(layout, sliced, rows, layout.dtype)
        for target, parts in zip(layout.targets, pieces, strict=True):
            parts.append(tile.result(target))
            if len(parts) > 1 and not is_by_row(target.kept):
                parts[:] = [combined(np, target, *parts)]
    results = [
        np.concatenate(parts) if is_by_row(s.kept) else parts[0]
        for s, parts in zip(layout.targets, pieces, strict=True)
    ]
    return [
        np.asarray(x[mask] if s.kept == PACKED else x, s.dtype)
        for s, x in zip(layout.targets, results, strict=True)
    ]


def combined(xp: Any, target: Target, a: Any, b: Any) -> Any:
    return {"sum": xp.add, "max": xp.maximum, "min": xp.minimum}[target.reduction](a, b)

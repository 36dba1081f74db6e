"""The Ops that find each key's first match, or all equal pairs, with references in NumPy."""

import os
from collections.abc import Sequence
from functools import cache
from operator import index
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import config
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.exceptions import ShapeError

from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise
from pytensor_fastpath.dtypes import FLOATS, NUMBERS
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.ops.portable import first_true, positions
from pytensor_fastpath.ops.relations import costs
from pytensor_fastpath.ops.relations.levels import first_matches, single_keys
from pytensor_fastpath.ops.relations.ops import check_lengths, relation_mask
from pytensor_fastpath.rewrites.joins import kernels


def key_dtype(a: str, b: str) -> str | None:
    """A dtype in which keys are equal just where `eq` finds them so."""
    if not {a, b} <= {*NUMBERS, "bool"}:
        return None
    if a == b != "bool":
        return a
    if {a, b} & set(FLOATS):
        return "float64"
    if "uint64" in (a, b):
        return None if a.startswith("int") or b.startswith("int") else "uint64"
    return "int64"


@cache
def max_pairs() -> int:
    """The pairs that fit in memory. A system may grant more, and then kill the process."""
    limits = [2**62]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    container = Path("/sys/fs/cgroup/memory.max")
    if os.access(container, os.R_OK) and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limits) // 16


def sorted_matches(xp: Any, a: Any, b: Any) -> tuple[Any, Any, Any]:
    """The argsort of `b`, and for each key of `a`, the start and count of its matches there."""
    order = xp.argsort(b, stable=True)
    starts, stops = (xp.searchsorted(b[order], a, side=side) for side in ("left", "right"))
    return order, starts, xp.where(a == a, stops - starts, 0)


class _Join(NativeOp):
    """Takes two vectors of keys. NaN equals nothing, and -0.0 equals 0.0."""

    def _lengths(self, a: Any, b: Any) -> tuple[Any, Any]:
        raise NotImplementedError

    def make_node(self, a: Any, b: Any, *second: Variable) -> Apply:
        a, b = pt.as_tensor(a), pt.as_tensor(b)
        if a.ndim != 1 or b.ndim != 1:
            raise TypeError(f"keys must be vectors, not arrays of {a.ndim} and {b.ndim} axes")
        if (dtype := key_dtype(a.dtype, b.dtype)) is None:
            raise TypeError(
                f"{a.dtype} and {b.dtype} keys cannot be matched; cast them to one real dtype"
            )
        lengths = self._lengths(a.type.shape[0], b.type.shape[0])
        outputs = [pt.tensor(dtype="int64", shape=(length,)) for length in lengths]
        return Apply(self, [a.astype(dtype), b.astype(dtype), *second], outputs)

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        lengths = self._lengths(shapes[0][0], shapes[1][0])
        if lengths[0] is None:
            raise ShapeError("the number of pairs depends on the keys")
        return [(length,) for length in lengths]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [keys.zeros_like(config.floatX) for keys in inputs]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Variable]:
        return [DisconnectedType()() for _ in outputs]


class FirstMatches(_Join):
    """For each key of `a`, and for each of `b`, the first position of its equal in `b`, or -1."""

    __props__ = ()
    gufunc_signature = "(n),(m)->(n),(m)"

    def _lengths(self, a: Any, b: Any) -> tuple[Any, Any]:
        return a, b

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        for output, keys in zip(outputs, inputs, strict=True):
            output[0] = first_matches(np, keys, inputs[1]).astype("int64")

    def decompose(self, a: Variable, b: Variable) -> list[Variable]:
        firsts = (first_true(relation_mask("eq", (keys, b)), 1) for keys in (a, b))
        return [pt.switch(first < b.shape[0], first, -1) for first in firsts]

    def source(self, node: Apply) -> KernelSource:
        return specialise(kernels.first_matches)


class EqualPairs(_Join):
    """`nonzero(a[:, None] == b)`. With a size, cut to that many pairs, or padded with zeros.

    A second pair of keys, of one dtype, may follow. Those keys must be equal too.
    """

    __props__ = ("size",)

    def __init__(self, size: int | None = None) -> None:
        self.size = size

    def _lengths(self, a: Any, b: Any) -> tuple[Any, Any]:
        return self.size, self.size

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        check_lengths(inputs, len(inputs[1]))
        order, starts, counts = sorted_matches(np, *single_keys(np, *inputs))
        total = int(counts.sum()) if self.size is None else self.size
        if total > max_pairs() // 3:  # NumPy's temporaries take twice as much again
            raise MemoryError(kernels.TOO_MANY_PAIRS)
        before = counts.cumsum() - counts
        rows = np.repeat(np.arange(len(counts)), np.clip(total - before, 0, counts))
        columns = order[(starts - before)[rows] + np.arange(len(rows))]
        for output, indices in zip(outputs, (rows, columns), strict=True):
            output[0] = np.pad(indices.astype("int64"), (0, total - len(indices)))

    def decompose(self, *keys: Variable) -> list[Variable]:
        mask, width = relation_mask("eq", keys).ravel(), pt.maximum(keys[1].shape[0], 1)
        if self.size is None:
            flat_indices = positions(mask)[mask]  # PyTorch has no `nonzero`
        else:
            end = mask.shape[0]
            padded = [pt.switch(mask, positions(mask), end), pt.full((self.size,), end)]
            flat_indices = pt.sort(pt.concatenate(padded))[: self.size]
            flat_indices = pt.switch(flat_indices < end, flat_indices, 0)
        return [flat_indices // width, flat_indices % width]

    def source(self, node: Apply) -> KernelSource:
        return specialise(
            kernels.equal_pairs,
            comparison="eq",
            two_keys=len(node.inputs) == 4,
            price=costs.LOOKUP_FOR_PAIRS,
            size=-1 if self.size is None else self.size,
            max_pairs=max_pairs(),
        )


def equal_pairs(a: Any, b: Any, size: int | None = None) -> tuple[Variable, Variable]:
    """The positions `i, j` where `a[i] == b[j]`, as `nonzero(eq(a[:, None], b))` orders them.

    Time and memory follow the keys plus the matches. With `size`, the result is cut to that many
    pairs or padded with zeros, as by `jnp.nonzero`. JAX needs it.
    """
    if size is not None:
        if not isinstance(size, int | np.integer):
            raise TypeError(f"size must be a plain integer, not {type(size).__name__}")
        if (size := index(size)) < 0:
            raise ValueError(f"size must not be negative, but is {size}")
    rows, columns = EqualPairs(size)(a, b)
    return rows, columns

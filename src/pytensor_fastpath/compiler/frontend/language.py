"""The primitives of the kernel language, a subset of Python that Numba and C++ both compile.

docs/kernels.md lists the subset. Each primitive here has a twin in `runtime.hpp`.
"""

from typing import Any, TypeVar

import numpy as np

Array = np.ndarray[Any, Any]
F = TypeVar("F")


class KernelParams:
    """Subclass this to declare the values that kernels are specialised on, as annotations."""


def inlined(function: F) -> F:
    """Marks a helper that is fast only if it is inlined."""
    return function


# A loop in which no iteration reads memory that another writes.
simd_range = range
# A loop whose every `total += term` may be added up in any order. No other arithmetic is reordered.
sum_range = range


def check_signals() -> None:
    """Raise `KeyboardInterrupt` after Ctrl-C. A loop that may run long calls this now and then."""


def key_bits(key: Any) -> Any:
    """An int64 that is equal for two keys of one dtype just where they are, NaN aside."""
    raise NotImplementedError("it exists only in compiled kernels")


def sort_in_place(x: Array) -> None:
    """Of a contiguous vector without NaN."""
    x.sort()


def with_length(shape: tuple[int, ...], axis: int, length: Any) -> tuple[int, ...]:
    """`shape`, with one entry replaced."""
    return (*shape[:axis], length, *shape[axis + 1 :])


def matmul(a: Array, b: Array) -> Array:
    """A contiguous product of two float matrices or two stacks of them, by BLAS."""
    return np.ascontiguousarray(a @ b)


def matmul_into(a: Array, b: Array, out: Array) -> None:
    """The same for two matrices, written to a contiguous one."""
    np.dot(a, b, out)


def flat(x: Array) -> Array:
    """`x` as a contiguous vector, copied only if it must be."""
    return np.ascontiguousarray(x).reshape(x.size)


def fold(x: Array, axis: int) -> Array:
    """`x` as a contiguous array of three axes: those before `axis`, `axis`, and those after."""
    outer = inner = 1
    for d in range(x.ndim):
        if d < axis:
            outer *= x.shape[d]
        elif d > axis:
            inner *= x.shape[d]
    return np.ascontiguousarray(x).reshape((outer, x.shape[axis], inner))

"""Small loops that several kernels share."""

from typing import Any

from pytensor_fastpath.compiler.subset.language import Array, flat, simd_range


def copy_vector(source: Array, target: Array) -> None:
    """Converts the entries to the target's dtype."""
    for i in simd_range(target.size):
        target[i] = target.dtype(source[i])


def all_finite(x: Array) -> Any:
    entries = flat(x)
    zero = x.dtype(0)
    for i in simd_range(entries.size):
        zero += 0 * entries[i]  # NaN for an infinity or a NaN
    return zero == 0

"""The dtypes that kernels take, and those in which they add."""

import numpy as np
from pytensor.graph.basic import Variable

FLOATS = ("float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = (*FLOATS, *INTEGERS)


def wide_dtype(dtype: str) -> str:
    """The dtype in which long sums are taken."""
    return {"f": "float64", "c": "complex128", "u": "uint64"}.get(np.dtype(dtype).kind, "int64")


def require_numbers(x: Variable, name: str = "x") -> None:
    if x.dtype not in NUMBERS:
        raise TypeError(
            f"{name} must hold integers, float32 or float64, not {x.dtype}; cast it first"
        )

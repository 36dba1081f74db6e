"""Random draws, by the routines that NumPy's generators use and export."""

import ctypes
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    clear,
    primitive,
    result,
)

# NumPy keeps what it has worked out for a binomial's parameters in less than this many words.
_BINOMIAL_WORDS = 32


class DrawParams(KernelParams):
    routine: str  # "binomial", "bounded_uint64", or "" for any that takes floats alone


@cache
def routine_address(name: str) -> int | None:
    library = ctypes.CDLL(import_module("numpy.random._generator").__file__)
    routine = getattr(library, f"random_{name}", None)
    return routine and ctypes.cast(routine, ctypes.c_void_p).value


@primitive
def _drawn(tracer: Any, routine: Any, dtype: Any, *arguments: Any) -> Any:
    return tracer.code.call(routine, *arguments, returns=dtype.name)


def draw(generator: Array, routine: Array, a: Array, b: Array, c: Array) -> None:
    """Draws once for each entry of `a`, `b` and `c`. A C routine ignores surplus parameters.

    The first result is the generator's address again, which puts later draws after these.
    """
    state = generator.item()
    result(0, ())[()] = state
    out = result(1, a.size)
    setup = clear(np.empty(_BINOMIAL_WORDS, np.int64))
    for n in range(a.size):
        if DrawParams.routine == "binomial":
            out[n] = _drawn(routine.item(), out.dtype, state, a[n], b[n], setup.address)
        elif DrawParams.routine == "bounded_uint64":
            out[n] = _drawn(routine.item(), out.dtype, state, a[n], b[n], 0, 0)
        else:
            out[n] = _drawn(routine.item(), out.dtype, state, a[n], b[n], c[n])


def generator_seeded_from(address: int) -> Any:
    """A new generator, whose seed is the next number of the one at this address."""
    state, next_number = (ctypes.c_uint64 * 2).from_address(address)
    return np.random.default_rng(
        ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)(next_number)(state)
    )

"""Finds NumPy's C routines for sorting and for FFTs, which run without the GIL."""

import ctypes
from functools import cache
from importlib import import_module

import numpy as np

from pytensor_fastpath.compiler.codegen import abi

# The place of `_PyDataType_GetArrFuncs` in NumPy's table, and those of a dtype's own routines.
_ROUTINES_OF_DTYPE = 365
_SLOTS = {"argmax": 26, "sort": 33, "stable_sort": 35, "argsort": 36, "stable_argsort": 38}
# The words of a ufunc that point to its loops and to their last arguments, and that count them.
_LOOPS, _LOOP_DATA, _LOOP_COUNT = range(abi.TYPE + 3, abi.TYPE + 6)
# The types of each FFT's loop, as (r)eal or (C)omplex.
_FFT_TYPES = {"rfft_n_even": "rr->C", "rfft_n_odd": "rr->C", "irfft": "Cr->r", "fft": "Cr->C"}


@cache
def numpy_address(routine: str) -> int:
    """The address of `numpy.NAME.DTYPE`, or 0 if this NumPy has no such routine."""
    _, name, dtype = routine.split(".")
    if name in _FFT_TYPES:
        return _fft_loop(name, np.dtype(dtype).char)
    getter = abi.words(abi.numpy_functions(), _ROUTINES_OF_DTYPE + 1)[_ROUTINES_OF_DTYPE]
    routines = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object)(getter)(np.dtype(dtype))
    return abi.words(routines, _SLOTS[name] + 1)[_SLOTS[name]]


def _fft_loop(name: str, real: str) -> int:
    """These ufuncs are private to NumPy, so all that a kernel assumes of them is checked."""
    ufunc = getattr(getattr(import_module("numpy.fft"), "_pocketfft_umath", None), name, None)
    types = _FFT_TYPES[name].replace("r", real).replace("C", real.upper())
    if not isinstance(ufunc, np.ufunc) or types not in ufunc.types:
        return 0
    fields, n = abi.words(id(ufunc), _LOOP_COUNT + 1), ufunc.types.index(types)
    has_loops = fields[_LOOPS] and fields[_LOOP_COUNT] % 2**32 == ufunc.ntypes
    if not has_loops or ufunc.signature not in ("(n),()->(m)", "(m),()->(n)"):
        return 0
    # Only the complex FFT reads its last argument, which points to true for the forward direction.
    flag = fields[_LOOP_DATA] and abi.words(fields[_LOOP_DATA], n + 1)[n]
    is_forward = bool(flag) and ctypes.string_at(flag, 1) == b"\1"
    return abi.words(fields[_LOOPS], n + 1)[n] if is_forward == (name == "fft") else 0

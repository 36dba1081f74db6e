"""What machine code assumes about this process, and a self-test that takes under a millisecond."""

import ctypes
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from scipy import LowLevelCallable

from pytensor_fastpath.compiler.codegen.symbols import capsule_address

# The 64-bit words of a NumPy array, after the header that every Python object has.
TYPE = object.__basicsize__ // 8 - 1
DATA, NDIM, LENGTHS, STRIDES, _, DESCRIPTOR, FLAGS = range(TYPE + 1, TYPE + 8)
ALIGNED, FORCE_CAST = 0x100, 0x10
# Places in NumPy's table of functions, and the version of its ABI that they belong to.
_ABI_VERSION, ARRAY_TYPE, FROM_ANY, NEW_FROM_DESCRIPTOR = 0, 2, 69, 94
_NUMPY_2 = 0x02000000

# Identifies the ABI in cache keys, as code compiled for one ABI must not run under another.
NAME = EXTENSION_SUFFIXES[0], TYPE, ctypes.sizeof(ctypes.c_ulong)


def words(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


def numpy_functions() -> int:
    return capsule_address(import_module("numpy._core._multiarray_umath")._ARRAY_API)


def _is_64_bit_cpython() -> bool:
    return (sys.implementation.name, sys.maxsize, sys.byteorder) == ("cpython", 2**63 - 1, "little")


def _has_known_arrays() -> bool:
    table, x = words(numpy_functions(), ARRAY_TYPE + 1), np.zeros((3, 5))
    version = ctypes.PYFUNCTYPE(ctypes.c_uint)(table[_ABI_VERSION])()
    if (version, table[ARRAY_TYPE]) != (_NUMPY_2, id(np.ndarray)):
        return False
    fields = words(id(x), FLAGS + 1)
    return (
        [fields[n] for n in (TYPE, DATA, DESCRIPTOR)] == [id(type(x)), x.ctypes.data, id(x.dtype)]
        and fields[NDIM] % 2**32 == x.ndim
        and fields[FLAGS] & ALIGNED != 0
        and (*words(fields[LENGTHS], 2), *words(fields[STRIDES], 2)) == (*x.shape, *x.strides)
    )


def _has_known_generators() -> bool:
    """NumPy's `bitgen_t` begins with the state, and the function that gives its next 64 bits."""
    bits = np.random.PCG64(0)
    following = ctypes.cast(bits.ctypes.next_uint64, ctypes.c_void_p).value
    layout = words(capsule_address(bits.capsule, b"BitGenerator"), 2)
    return list(layout) == [bits.ctypes.state_address, following]


def _has_32_bit_blas() -> bool:
    """The name of a routine's capsule is its C signature. The first number in each is a length."""
    routines = (
        LowLevelCallable.from_cython(import_module(f"scipy.linalg.cython_{library}"), name)
        for library, name in (("blas", "dgemv"), ("lapack", "dpotrf"))
    )
    return all(re.match(r"void \(char \*, int \*", routine.signature) for routine in routines)


def _may_run_new_code() -> bool:
    llvm.check_jit_execution()
    return True


# In this order, since each check may read memory in the way that an earlier one has confirmed.
_CHECKS: dict[str, Callable[[], bool]] = {
    "a 64-bit, little-endian CPython": _is_64_bit_cpython,
    "NumPy 2's layout of arrays": _has_known_arrays,
    "NumPy 2's layout of random generators": _has_known_generators,
    "a SciPy whose BLAS takes 32-bit integers": _has_32_bit_blas,
    "the right to run new machine code": _may_run_new_code,
}


@cache
def obstacle() -> str | None:
    """Why no kernel may run in this process, if that is so."""
    for need, check in _CHECKS.items():
        try:
            if not check():
                return f"pytensor-fastpath needs {need}"
        except Exception as error:
            return f"pytensor-fastpath needs {need} ({error!r})"
    return None


def require_fit() -> None:
    """Raises unless new code may run. It checks each time, as a process can lose the right."""
    if reason := obstacle():
        raise RuntimeError(f"{reason}, so it cannot run this kernel")
    llvm.check_jit_execution()

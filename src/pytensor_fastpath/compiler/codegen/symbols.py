"""Finds the routines of SciPy that kernels call. LLVM finds those of libc and Python itself."""

import ctypes
from importlib import import_module
from typing import Any

from scipy import LowLevelCallable

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_address(capsule: Any, name: bytes | None = None) -> int:
    return _pointer_in(capsule, name)


def scipy_address(routine: str, operands: int) -> int:
    """`scipy.NAME` is a special function, and `scipy.blas.NAME` or `scipy.lapack.NAME` the rest."""
    *library, name = routine.split(".")[1:]
    if library:
        module = import_module(f"scipy.linalg.cython_{library[0]}")
        function = LowLevelCallable.from_cython(module, name)
    else:
        module = import_module("scipy.special.cython_special")
        exported = (n for n in module.__pyx_capi__ if n.split("_fuse_")[-1].lstrip("0123_") == name)
        variants = (LowLevelCallable.from_cython(module, n) for n in exported)
        wanted = f"double ({'double, ' * operands}int "
        function = next(variant for variant in variants if variant.signature.startswith(wanted))
    return capsule_address(function.function, function.signature.encode())

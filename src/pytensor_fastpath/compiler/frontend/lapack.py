"""The BLAS and LAPACK routines that kernels may call, from the library that SciPy links.

They take Fortran's arguments, on float64 matrices stored by columns. A matrix is two arguments: a
contiguous array, and the offset of its first entry. LAPACK's `info` is returned. This module
declares the routines and spells them in C++, and `numba_lapack.py` defines them for Numba.
"""

from collections.abc import Callable
from typing import Any

# Fortran's one-letter options.
LEFT = LOWER = ord("L")
RIGHT, PLAIN, TRANSPOSED = map(ord, "RNT")

# Each routine's module in `scipy.linalg`, and its arguments: a character, an integer, a double, a
# matrix, or the status.
ROUTINES = {
    "dgemm": ("cython_blas", "cciiidmimidmi"),
    "dtrmm": ("cython_blas", "cccciidmimi"),
    "dtrsm": ("cython_blas", "cccciidmimi"),
    "dtrsv": ("cython_blas", "cccimimi"),
    "dpotrf": ("cython_lapack", "cimis"),
}


def _declared(*arguments: Any) -> Any:
    raise NotImplementedError("these routines exist only in compiled kernels")


dgemm: Callable[..., int] = _declared
dtrmm: Callable[..., int] = _declared
dtrsm: Callable[..., int] = _declared
dtrsv: Callable[..., int] = _declared
dpotrf: Callable[..., int] = _declared

_LOOKUP = """
inline void* scipy_routine(Arena& arena, const char* module, const char* name) {
  auto owned = [&](PyObject* object) { return reinterpret_cast<PyObject*>(arena.keep(object)); };
  PyObject* table = PyObject_GetAttrString(owned(PyImport_ImportModule(module)), "__pyx_capi__");
  PyObject* capsule = owned(PyMapping_GetItemString(owned(table), name));
  void* routine = PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule));
  if (!routine) throw Failure{nullptr, nullptr};
  return routine;
}
"""

_WRAPPER = """
inline npy_intp {name}(Arena& arena, {parameters}) {{
  static void* routine = nullptr;  // no guarded initialiser: an import may release the GIL
  if (!routine) routine = scipy_routine(arena, "scipy.linalg.{module}", "{name}");
  int info = 0;
  reinterpret_cast<void (*)({pointers})>(routine)({arguments});
  return info;
}}
"""

# For each kind of argument: the wrapper's parameters, and what it passes on.
_SPELLINGS = {
    "c": ("char a{0}", "&a{0}"),
    "i": ("int a{0}", "&a{0}"),
    "d": ("double a{0}", "&a{0}"),
    "m": ("const Matrix& a{0}, npy_intp at{0}", "a{0}.data + at{0}"),
    "s": ("", "&info"),
}

_MATRIX = """
struct Matrix {
  double* data;
  template <int N>
  Matrix(const Array<double, N, true>& array) : data(array.data) {}
};
"""


def _wrapper(name: str, module: str, kinds: str) -> str:
    parameters, arguments = (
        ", ".join(filter(None, (_SPELLINGS[kind][side].format(n) for n, kind in enumerate(kinds))))
        for side in (0, 1)
    )
    pointers = ", ".join(["void*"] * len(kinds))
    return _WRAPPER.format(
        name=name, module=module, parameters=parameters, pointers=pointers, arguments=arguments
    )


def cpp_header() -> str:
    """To follow `runtime.hpp`."""
    wrappers = "".join(_wrapper(name, *routine) for name, routine in ROUTINES.items())
    return f"namespace fastpath {{{_LOOKUP}{_MATRIX}{wrappers}}}\n"

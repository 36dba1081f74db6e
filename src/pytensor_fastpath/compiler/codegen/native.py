"""Compiles kernels for this CPU, and loads them into the process."""

import builtins
import ctypes
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from scipy import LowLevelCallable
from scipy.special import cython_special

from pytensor_fastpath.compiler.codegen import threads
from pytensor_fastpath.compiler.codegen.cache import cached
from pytensor_fastpath.compiler.codegen.render import render, runtime
from pytensor_fastpath.compiler.codegen.targets import host
from pytensor_fastpath.compiler.codegen.versions import Versions
from pytensor_fastpath.compiler.ir.statements import Error, Kernel, Version

# A number, or an argument and one of its axes.
Length = int | tuple[int, int]

_lock = threading.RLock()
_kept: list[Any] = []  # what loaded code lives in, or points to


class NativeKernel(NamedTuple):
    name: str
    address: int
    errors: tuple[Error, ...]
    results: tuple[tuple[str, tuple[Length, ...]], ...]  # each one's dtype and lengths

    def __call__(self, *arguments: Any) -> list[np.ndarray[Any, Any]]:
        """The arguments must have the dtypes and axes that the kernel was made for."""
        arrays = [np.asarray(x) for x in arguments]
        results = [
            np.empty(
                [n if isinstance(n, int) else arrays[n[0]].shape[n[1]] for n in lengths], dtype
            )
            for dtype, lengths in self.results
        ]
        words = [word for x in arrays for word in (x.ctypes.data, *x.shape, *x.strides)]
        words += [x.ctypes.data for x in results]
        packed = (ctypes.c_int64 * (len(words) + 1))(*words, True)
        # This kind of call keeps the GIL, and raises after an interrupt.
        entry = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(self.address)
        if status := entry(packed):
            kind, message = self.errors[status - 1]
            raise kind(message)
        return [
            x.reshape(x.shape[::-1]).T if packed[-1] >> n & 1 else x for n, x in enumerate(results)
        ]


@cache
def _environment() -> str:
    """All that shapes a kernel's code, besides its formula."""
    package = Path(__file__).parents[2]
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".ll"))
    code = sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    return repr((code, host(), llvmlite.__version__))


def _load(code: bytes, exported: Iterable[str]) -> Any:
    """Makes the exported functions known by name, to other kernels and to Numba's code."""
    # llvmlite's memory manager keeps the code near its constants. It must start afresh for each
    # object, as it leaves no room for the addresses of foreign functions but the rest of a page.
    machine = host().llvm_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _kept.append(engine)
    for name in exported:
        llvm.add_symbol(name, engine.get_function_address(name))
    return engine


def _name(formula: str) -> str:
    return f"fastpath_{sha256((formula + _environment()).encode()).hexdigest()[:32]}"


@cache
def _load_runtime() -> None:
    text = runtime(ctypes.sizeof(ctypes.c_ulong))
    code = cached(_name(text), lambda: host().object_code(text))
    place = _load(code, re.findall(r"define \w+ @(\w+)", text)).get_global_value_address
    threads.configure(place("fastpath_main_thread"), place("fastpath_threads"))


def _scipy_address(name: str, operands: int) -> int:
    wanted = f"double ({'double, ' * operands}int "
    exported = (
        n for n in cython_special.__pyx_capi__ if n.split("_fuse_")[-1].lstrip("0123_") == name
    )
    found = (LowLevelCallable.from_cython(cython_special, n) for n in exported)
    routine = next(routine for routine in found if routine.signature.startswith(wanted))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_pointer = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))
    return get_pointer(routine.function, routine.signature.encode())


def _results(kernel: Kernel) -> Sequence[tuple[str, tuple[Length, ...]]]:
    places = {x: (n, k) for n, a in enumerate(kernel.arguments) for k, x in enumerate(a.lengths)}
    return [
        (buffer.dtype, tuple(places.get(x, x.value) for x in lengths))
        for buffer, lengths, _ in kernel.results
    ]


_loaded: dict[str, tuple[int, Any, Any]] = {}  # each one's address, errors and results


def compiled(
    formula: str,
    build: Callable[..., Kernel],
    kinds: Sequence[type[Exception]] = (),
    version: Version | None = None,
) -> NativeKernel:
    """The kernel that `build(machine)` makes. `formula` is the key, and must tell it from others.

    `kinds` are the exceptions that it may raise, besides Python's own. If it declines some calls,
    `build(machine, version)` must make the kernel for those, and is kept for that.
    """
    # A class may be local, and two may share a name, so the cache knows them by their places.
    name = _name(repr((formula, [kinds.index(kind) for kind in kinds], version)))

    def make() -> Any:
        kernel = build(host().machine, version) if version else build(host().machine)
        text, errors, routines, checks = render(kernel, name)
        named = [(kinds.index(k) if k in kinds else k.__name__, message) for k, message in errors]
        return host().object_code(text), named, tuple(_results(kernel)), routines, checks

    with _lock:
        if name not in _loaded:
            _load_runtime()
            code, errors, results, routines, checks = cached(name, make)
            for routine, operands in routines.items():
                if routine.startswith("scipy."):
                    llvm.add_symbol(routine, _scipy_address(routine.partition(".")[2], operands))
            engine = _load(code, [name])
            if checks:
                address_of = partial(_version_address, formula, build, kinds, errors)
                head = engine.get_global_value_address(f"{name}.versions")
                _kept.append(Versions(head, checks[0], checks[1], address_of))
            _loaded[name] = engine.get_function_address(name), errors, results
        address, errors, results = _loaded[name]
    classes = (kinds[k] if isinstance(k, int) else getattr(builtins, k) for k, _ in errors)
    return NativeKernel(name, address, tuple(map(Error, classes, (m for _, m in errors))), results)


def _version_address(
    formula: str, build: Callable[..., Kernel], kinds: Any, errors: Any, version: Version
) -> int:
    kernel = compiled(formula, build, kinds, version)
    assert _loaded[kernel.name][1] == errors, "the caller knows only the first version's errors"
    return kernel.address

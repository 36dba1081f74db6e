"""Compiles kernels for this CPU, keeps them on disk, and loads them into the process."""

import ctypes
import os
import pickle
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import pytensor
from scipy import LowLevelCallable
from scipy.special import cython_special

from pytensor_fastpath.backends.llvm import threads
from pytensor_fastpath.backends.llvm.render import render
from pytensor_fastpath.loopir.machine import Machine
from pytensor_fastpath.loopir.statements import Error, Kernel

# A number, or an argument and one of its axes.
Length = int | tuple[int, int]

_lock = threading.RLock()
_engines: list[Any] = []  # which own the loaded code
# Every object has writable data, so that such a page is set aside.
_WRITABLE = "@writable = global i64 1\n"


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
        # This kind of call keeps the GIL, and raises after an interrupt.
        entry = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(self.address)
        if status := entry((ctypes.c_int64 * len(words))(*words)):
            kind, message = self.errors[status - 1]
            raise kind(message)
        return results


@cache
def _cpu() -> tuple[str, str]:
    """Its name and features. Numba's settings name another, as they do for Numba's own code."""
    name = os.environ.get("NUMBA_CPU_NAME")
    features = "" if name else llvm.get_host_cpu_features().flatten()
    return name or llvm.get_host_cpu_name(), os.environ.get("NUMBA_CPU_FEATURES", features)


def machine() -> Machine:
    features = _cpu()[1].split(",")
    is_arm = llvm.get_process_triple().startswith(("aarch64", "arm64"))
    if "+avx512f" in features:
        return Machine(register_bytes=64, registers=32)
    return Machine(register_bytes=32 if "+avx2" in features else 16, registers=32 if is_arm else 16)


def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_cpu(), opt=2, reloc="pic", codemodel="small", jit=True)


@cache
def _environment() -> str:
    """All that shapes a kernel's code, besides its formula."""
    package = Path(__file__).parents[2]
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".ll"))
    code = sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    return repr((code, _cpu(), llvm.get_process_triple(), llvmlite.__version__))


def _object_code(text: str) -> bytes:
    """The schedule has done the optimising, so LLVM only puts variables in registers."""
    target, module = _target(), llvm.parse_assembly(_WRITABLE + text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sroa_pass()  # the first finds that a small buffer's address goes nowhere
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return target.emit_object(module)


def _from_disk(name: str, make: Callable[[], Any]) -> Any:
    path = Path(pytensor.config.base_compiledir, "fastpath", name)
    with suppress(FileNotFoundError):
        stored = path.read_bytes()
        if sha256(stored[32:]).digest() == stored[:32]:  # damaged code must never run
            return pickle.loads(stored[32:])
    stored = pickle.dumps(value := make())
    path.parent.mkdir(parents=True, exist_ok=True)
    # Under another name first, as another process may be reading.
    (draft := path.with_name(uuid4().hex)).write_bytes(sha256(stored).digest() + stored)
    draft.replace(path)
    return value


def _load(code: bytes, exported: Iterable[str]) -> Any:
    """Makes the exported functions known by name, to other kernels and to Numba's code."""
    # llvmlite's memory manager keeps the code near its constants. It must start afresh for each
    # object, as it leaves no room for the addresses of foreign functions but the rest of a page.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target(), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    for name in exported:
        llvm.add_symbol(name, engine.get_function_address(name))
    return engine


def _name(formula: str) -> str:
    return f"fastpath_{sha256((formula + _environment()).encode()).hexdigest()[:32]}"


@cache
def _load_runtime() -> None:
    text = Path(__file__).with_name("runtime.ll").read_text()
    code = _from_disk(_name(text), lambda: _object_code(text))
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
        for buffer, lengths in kernel.results
    ]


_loaded: dict[str, NativeKernel] = {}


def compiled(formula: str, build: Callable[[Machine], Kernel]) -> NativeKernel:
    """The kernel that `build` makes. `formula` must tell it from every other: it is the key."""
    name = _name(formula)

    def make() -> Any:
        kernel = build(machine())
        text, errors, routines = render(kernel, name)
        return _object_code(text), errors, tuple(_results(kernel)), routines

    with _lock:
        if name not in _loaded:
            _load_runtime()
            code, errors, results, routines = _from_disk(name, make)
            for routine, operands in routines.items():
                if routine.startswith("scipy."):
                    llvm.add_symbol(routine, _scipy_address(routine.partition(".")[2], operands))
            address = _load(code, [name]).get_function_address(name)
            _loaded[name] = NativeKernel(name, address, errors, results)
        return _loaded[name]

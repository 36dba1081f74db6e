"""Compiles routines for this CPU, or finds them in the cache, and loads them into the process."""

import builtins
import ctypes
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from pytensor_fastpath.compiler.codegen import abi, background, threads
from pytensor_fastpath.compiler.codegen.cache import cached, holds
from pytensor_fastpath.compiler.codegen.numpy_routines import numpy_address
from pytensor_fastpath.compiler.codegen.render import render
from pytensor_fastpath.compiler.codegen.symbols import scipy_address
from pytensor_fastpath.compiler.codegen.targets import host
from pytensor_fastpath.compiler.ir.statements import Error, Routine

_engines: list[Any] = []  # kept alive, as each engine owns the memory of its code


class LoadedCode(NamedTuple):
    addresses: dict[str, int]
    errors: tuple[Error, ...]


@cache
def environment() -> str:
    """The part of a cache key that all kernels share: our source, the CPU, llvmlite and the ABI."""
    code = sha256()
    for folder, subfolders, names in os.walk(Path(__file__).parents[2]):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".ll"))):
            with open(os.path.join(folder, name), "rb", buffering=0) as source:
                code.update(source.read())
    return repr((code.hexdigest(), host(), llvmlite.__version__, abi.NAME))


def _file_name(key: object) -> str:
    return f"fastpath_{sha256(repr((key, environment())).encode()).hexdigest()[:32]}"


def _load(code: bytes, names: Iterable[str]) -> dict[str, int]:
    abi.require_fit()
    # llvmlite's memory manager keeps the code near its constants. It must start afresh for each
    # object, as it leaves no room for the addresses of foreign functions but the rest of a page.
    machine = host().llvm_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return {name: engine.get_global_value_address(name) for name in names}


def export(addresses: Mapping[str, int]) -> None:
    """Registers the addresses by name, for all code that is loaded later, including Numba's."""
    for name, address in addresses.items():
        llvm.add_symbol(name, address)


def assembly_runtime(long_bytes: int) -> str:
    """The LLVM IR of the helpers that every routine may call, for this size of a C `long`."""
    text = "".join(Path(__file__).with_name(f"{x}.ll").read_text() for x in ("runtime", "pool"))
    return Template(text).substitute(ulong=f"i{8 * long_bytes}")


class _Module(NamedTuple):
    text: str
    names: list[str]
    errors: list[tuple[int | str, str]]
    foreign: Mapping[str, Any]


def _assembly_module() -> _Module:
    text = assembly_runtime(ctypes.sizeof(ctypes.c_ulong))
    return _Module(text, sorted(set(re.findall(r"@(fastpath_\w+)", text))), [], {})


def _rendered(
    build: Callable[[], Mapping[str, Routine]],
    raised: Sequence[type[Exception]] = (),
    checks_bounds: bool = False,
) -> _Module:
    text, errors, foreign = render(routines := build(), checks_bounds)
    named = [(raised.index(k) if k in raised else k.__name__, message) for k, message in errors]
    return _Module(text, list(routines), named, foreign)


_loaded: dict[str, tuple[dict[str, int], Any]] = {}
# The modules that a thread is compiling, each with the function that waits for its machine code.
_ahead: dict[str, tuple[_Module, Callable[[], bytes]]] = {}


def _start(name: str, make: Callable[[], _Module]) -> None:
    if not (name in _loaded or name in _ahead or holds(name)):
        module = make()
        _ahead[name] = module, background.started(partial(host().object_code, module.text))


def compile_ahead(key: object, build: Callable[[], Mapping[str, Routine]]) -> None:
    """Has a thread make the machine code for a later `compiled(key, build)`."""
    with background.lock:
        _start(_file_name("runtime"), _assembly_module)
        _start(_file_name((key, [], False)), partial(_rendered, build))


def _loaded_module(name: str, make: Callable[[], _Module], is_optimised: bool = False) -> Any:
    def stored() -> Any:
        module, wait = _ahead.pop(name, None) or (make(), None)
        work = partial(host().object_code, module.text, is_optimised)
        return wait() if wait else background.overlapped(work), *module[1:]

    if name not in _loaded:
        code, names, errors, foreign = cached(name, stored)
        export({k: scipy_address(k, n) for k, n in foreign.items() if k.startswith("scipy.")})
        export({k: numpy_address(k) for k in foreign if k.startswith("numpy.")})
        if name not in _loaded:  # the task that ran beside the compile may have loaded it
            _loaded[name] = _load(code, names), errors
    return _loaded[name]


@cache
def _load_assembly_runtime() -> None:
    addresses, _ = _loaded_module(_file_name("runtime"), _assembly_module)
    export(addresses)
    threads.attach(addresses)


def compiled(
    key: object,
    build: Callable[[], Mapping[str, Routine]],
    raised: Sequence[type[Exception]] = (),
    is_optimised: bool = False,
    checks_bounds: bool = False,
) -> LoadedCode:
    """The routines that `build` makes. The `repr` of the key must tell them from all others.

    `raised` lists the exception classes that they may raise, besides the built-in ones.
    """
    # A class may be local, and two may share a name, so the cache stores their indices.
    name = _file_name((key, [raised.index(error) for error in raised], checks_bounds))
    with background.lock:
        _load_assembly_runtime()
        make = partial(_rendered, build, raised, checks_bounds)
        addresses, errors = _loaded_module(name, make, is_optimised)
    classes = (raised[k] if isinstance(k, int) else getattr(builtins, k) for k, _ in errors)
    return LoadedCode(addresses, tuple(map(Error, classes, (message for _, message in errors))))

"""Compiles routines for this CPU, or finds them in the cache, and loads them into the process."""

import builtins
import ctypes
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from pytensor_fastpath.compiler.codegen import abi, threads
from pytensor_fastpath.compiler.codegen.cache import cached
from pytensor_fastpath.compiler.codegen.render import render
from pytensor_fastpath.compiler.codegen.symbols import scipy_address
from pytensor_fastpath.compiler.codegen.targets import host
from pytensor_fastpath.compiler.ir.statements import Error, Routine

lock = threading.RLock()
_engines: list[Any] = []  # what loaded code lives in


class LoadedCode(NamedTuple):
    addresses: dict[str, int]
    errors: tuple[Error, ...]


@cache
def environment() -> str:
    """All that shapes machine code, besides what it computes."""
    package = Path(__file__).parents[2]
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".ll"))
    code = sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    return repr((code, host(), llvmlite.__version__, abi.NAME))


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
    """Makes them known by name to the code that is loaded later, Numba's too."""
    for name, address in addresses.items():
        llvm.add_symbol(name, address)


def assembly_runtime(long_bytes: int) -> str:
    """What every routine may call, where a C `long` has this size."""
    text = "".join(Path(__file__).with_name(f"{x}.ll").read_text() for x in ("runtime", "pool"))
    return Template(text).substitute(ulong=f"i{8 * long_bytes}")


@cache
def _load_assembly_runtime() -> None:
    text = assembly_runtime(ctypes.sizeof(ctypes.c_ulong))
    code = cached(_file_name(text), lambda: host().object_code(text))
    export(found := _load(code, set(re.findall(r"@(fastpath_\w+)", text))))
    threads.attach(found)


_loaded: dict[str, tuple[dict[str, int], Any]] = {}


def compiled(
    key: object,
    build: Callable[[], Mapping[str, Routine]],
    kinds: Sequence[type[Exception]] = (),
    is_optimised: bool = False,
    checks_bounds: bool = False,
) -> LoadedCode:
    """The routines that `build` makes. The `repr` of the key must tell them from all others.

    `kinds` are the exceptions that they may raise, besides Python's own.
    """
    # A class may be local, and two may share a name, so the cache knows them by their places.
    name = _file_name((key, [kinds.index(kind) for kind in kinds], checks_bounds))

    def make() -> Any:
        text, errors, foreign = render(routines := build(), checks_bounds)
        named = [(kinds.index(k) if k in kinds else k.__name__, message) for k, message in errors]
        return host().object_code(text, is_optimised), list(routines), named, foreign

    with lock:
        if name not in _loaded:
            _load_assembly_runtime()
            code, names, errors, foreign = cached(name, make)
            export({k: scipy_address(k, n) for k, n in foreign.items() if k.startswith("scipy.")})
            _loaded[name] = _load(code, names), errors
        addresses, errors = _loaded[name]
    classes = (kinds[k] if isinstance(k, int) else getattr(builtins, k) for k, _ in errors)
    return LoadedCode(addresses, tuple(map(Error, classes, (message for _, message in errors))))

"""A native program: a list of compiled versions, which grows when a call fits none of them."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pytensor_fastpath.compiler.codegen import abi, background, loading
from pytensor_fastpath.compiler.codegen.targets import host
from pytensor_fastpath.compiler.ir.kernels import (
    ALLOCATE,
    FIRST_RESULT,
    TAKES_FORTRAN_ORDER,
    Kernel,
    Signature,
    entry_point,
)
from pytensor_fastpath.compiler.ir.statements import NO_MEMORY, Error, Status
from pytensor_fastpath.compiler.runtime import running
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.compiler.subset.tracing import traced_kernel

Arrays = Sequence[np.ndarray[Any, Any]]

# The errors of all kernels in the process. Those of one kernel are consecutive.
_errors: list[Error] = []
_first_errors: dict[tuple[Error, ...], int] = {}


def _array(address: int, dtype: str, shape: Sequence[int], strides: Any = None) -> Any:
    described = {"version": 3, "typestr": np.dtype(dtype).str, "data": (address, False)}
    described |= {"shape": tuple(shape), "strides": strides and tuple(strides)}
    return (
        np.asarray(SimpleNamespace(__array_interface__=described))
        if address
        else np.empty(shape, dtype)
    )


def _routine(name: str, parameters: int) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * (1 + parameters))(running.addresses()[name])


def checks_bounds() -> bool:
    """Whether kernels check every access and the IR is verified, as in the tests."""
    return os.environ.get("PYTENSOR_FASTPATH_CHECK_BOUNDS", "0") not in ("", "0")


class Version:
    """A kernel's machine code, with the words of its block."""

    def __init__(
        self,
        key: object,
        build: Callable[[Machine], Kernel],
        block: Sequence[int] = (),
        raised: Sequence[type[Exception]] = (),
        is_optimised: bool = False,
    ) -> None:
        """The `repr` of the key must tell the kernel from all others."""
        running.addresses()
        addresses, errors = loading.compiled(
            key,
            lambda: {"kernel": entry_point(build(host().machine))},
            raised,
            is_optimised,
            checks_bounds(),
        )
        if errors not in _first_errors:
            _first_errors[errors] = running.SHARED_ERRORS + len(_errors) - 1
            _errors.extend(errors)
        words = 0, 0, addresses["kernel"], _first_errors[errors], 0, *block
        self.words = (ctypes.c_int64 * len(words))(*words)
        self.refuses = False  # true if it has only guards, and hands its calls to Python
        self.tracking: Callable[[], Version | None] | None = None  # builds the bad-index version


class NativeProgram:
    def __init__(self, signature: Signature) -> None:
        running.addresses()
        self.signature = signature
        self.versions: dict[int, Version] = {}  # by address
        self.launcher: Any = None  # set by `link/launching.py`
        self._header = (ctypes.c_int64 * 2)(0, id(self))
        self.address = ctypes.addressof(self._header)

    def version_for(self, arguments: Arrays, takes_fortran_order: bool) -> Version | None:
        """A new version for this call, or None to have `interpreted` compute the results."""
        raise NotImplementedError

    def interpreted(self, arguments: Arrays) -> Arrays:
        raise NotImplementedError

    def __call__(self, request: int) -> int:
        """Answers `running.ask` with the address of a version, or else with the call's status."""
        status, link, argument_words, result_words = abi.words(request, 4)
        if status > 0:
            error, message = _errors[status - running.SHARED_ERRORS]
            raise error(message)
        arguments = self._arguments(argument_words)
        previous: Any = self.versions.get(link - 8 * running.TRACKING)
        if status == Status.REFUSED:
            return self.refused(previous, arguments, result_words)
        with background.lock:
            if linked := abi.words(link, 1)[0]:  # another thread has compiled it meanwhile
                return linked
            if status == Status.BAD_INDEX:
                version = previous.tracking()
            else:
                header = abi.words(result_words, FIRST_RESULT)
                version = self.version_for(arguments, bool(header[TAKES_FORTRAN_ORDER]))
            if version is not None:
                return self.linked(version, link)
        return self._hand_over(self.interpreted(arguments), result_words)

    def refused(self, version: Version, arguments: Arrays, results: int) -> int:
        """Answers a call that this version has ended as refused."""
        return self._hand_over(self.interpreted(arguments), results)

    def linked(self, version: Version, link: int) -> int:
        """Puts the version's address in the word at `link`."""
        self.versions[address := ctypes.addressof(version.words)] = version
        abi.words(link, 1)[0] = address
        return address

    def unlink(self) -> None:
        """Has the next call ask for a version. The old ones stay, as threads may be in them."""
        self._header[0] = 0

    def run(self, arguments: Arrays, results: Arrays) -> None:
        """Fills arrays in C order that have the results' shapes. `link/launching.py` is quicker."""
        inputs = [word for x in arguments for word in (x.ctypes.data, *x.shape, *x.strides)]
        outputs = [
            *[0] * FIRST_RESULT,
            *(word for x in results for word in (x.ctypes.data, x.nbytes)),
        ]
        tables = [np.array(words, "int64") for words in (inputs, outputs)]
        _routine("fastpath_run_or_raise", 3)(self.address, *(x.ctypes.data for x in tables))

    def _arguments(self, address: int) -> Arrays:
        arrays = []
        for dtype, ndim in self.signature.arguments:
            data, *layout = abi.words(address, 1 + 2 * ndim)
            arrays.append(_array(data, dtype, layout[:ndim], layout[ndim:] or None))
            address += 8 * (1 + 2 * ndim)
        return arrays

    def _hand_over(self, results: Arrays, header: int) -> int:
        words = abi.words(header, FIRST_RESULT + 2 * len(results))
        if words[ALLOCATE]:  # a kernel that gave up may have asked for results of other shapes
            words[FIRST_RESULT:] = [0] * 2 * len(results)
        allocate = _routine("fastpath_result", 6)
        for n, (x, (dtype, _)) in enumerate(zip(results, self.signature.results, strict=True)):
            shape = np.array(np.shape(x), "int64")
            size = np.dtype(dtype).itemsize
            if not (address := allocate(header, n, len(shape), shape.ctypes.data, size, False)):
                raise NO_MEMORY.kind(NO_MEMORY.message)
            _array(address, dtype, shape.tolist())[...] = x
        return 0


class KernelSource(NamedTuple):
    """A kernel that serves every call. The `repr` of the key must tell it from all others."""

    key: object
    build: Callable[[Signature, Machine], Kernel]
    is_handwritten: bool = False


def specialise(kernel: Callable[..., Any], **params: Any) -> KernelSource:
    """A kernel in the Python subset, with the values of its `KernelParams`."""
    key = kernel.__module__, kernel.__name__, sorted(params.items())
    return KernelSource(key, partial(traced_kernel, kernel, params), is_handwritten=True)


class _KernelProgram(NativeProgram):
    source: KernelSource

    def version_for(self, arguments: Arrays, takes_fortran_order: bool) -> Version:
        key, build, is_handwritten = self.source
        build_for = partial(build, self.signature)
        return Version((key, self.signature), build_for, is_optimised=is_handwritten)


@cache
def _kernel_program(key: str, signature: Signature) -> _KernelProgram:
    return _KernelProgram(signature)


def program_of(source: KernelSource, signature: Signature) -> NativeProgram:
    """The program of a kernel. It is compiled at its first call, and is never freed."""
    program = _kernel_program(repr(source.key), signature)
    program.source = source
    return program

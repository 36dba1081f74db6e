"""Keeps the C++ compiler out of graphs that PyTensor was asked to run in Python.

Initial points, shapes and folded constants are computed in Python, as they are needed only a few
times. Yet PyTensor compiles each node inside a scan or an `OpFromGraph` to C, at up to a second a
node. Here such a node starts in Python, and gets its C code only if it turns out to run for long.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from types import ModuleType
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.link.c.op import COp
from pytensor.link.vm import VMLinker

from pytensor_fastpath import switch
from pytensor_fastpath.integrations.wrapping import require_parameters

# This many steps in Python waste about as long as it takes to load a node's C code from the cache.
_MOST_PYTHON_STEPS = 2_000
_C_LOOP = "pytensor.link.c.cvm"

_defers: ContextVar[bool] = ContextVar("fastpath_defers_c", default=False)


@contextmanager
def _deferring(state: bool) -> Iterator[None]:
    token = _defers.set(state and switch.is_enabled())
    try:
        yield
    finally:
        _defers.reset(token)


class _DeferredThunk:
    """Runs a node in Python at first, and by its usual thunk later, or if Python fails on it."""

    lazy = False

    def __init__(self, node: Apply, *storage: Any) -> None:
        self._make_thunk = partial(node.op.make_thunk, node, *storage)
        self._python = self._make_thunk(impl="py")
        self._compiled: Any = None
        self.inputs, self.outputs = self._python.inputs, self._python.outputs
        scalar_op = getattr(node.op, "scalar_op", None)
        self._steps_by_entry = scalar_op and getattr(scalar_op, "nfunc_spec", None) is None
        self._steps = 0

    def __call__(self) -> Any:
        if self._compiled is None:
            self._steps += max(np.size(x) for [x] in self.inputs) if self._steps_by_entry else 1
            if self._steps <= _MOST_PYTHON_STEPS:
                with suppress(Exception), np.errstate(all="ignore"):  # C code warns of nothing
                    return self._python()
            with _deferring(False):
                self._compiled = self._make_thunk()
        return self._compiled()


def _deferring_inside(make_thunk: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(make_thunk)
    def hook(
        self: Any,
        node: Apply,
        storage_map: Any,
        compute_map: Any,
        no_recycling: Any,
        impl: Any = None,
    ) -> Any:
        storage = storage_map, compute_map, no_recycling
        if impl != "py" and _defers.get():
            return _DeferredThunk(node, *storage)
        with _deferring(impl == "py"):
            return make_thunk(self, node, *storage, impl)

    return hook


def _without_c_loop(make_vm: Callable[..., Any]) -> Callable[..., Any]:
    """PyTensor compiles its C loop over thunks even for a linker that loops in Python."""

    @wraps(make_vm)
    def hook(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.use_cloop or _C_LOOP in sys.modules or not switch.is_enabled():
            return make_vm(self, *args, **kwargs)
        modules: dict[str, Any] = sys.modules
        modules[_C_LOOP] = None  # its import now raises an ImportError, which PyTensor expects
        try:
            return make_vm(self, *args, **kwargs)
        finally:
            modules.pop(_C_LOOP, None)

    return hook


def register(scans: ModuleType) -> None:
    make_c_thunk, parameters = COp.make_c_thunk, "self node storage_map compute_map no_recycling"
    for function in (make_c_thunk, scans.Scan.make_thunk, OpFromGraph.make_thunk):
        require_parameters(function, parameters)

    @wraps(make_c_thunk)
    def hook(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _DeferredThunk(*args) if _defers.get() else make_c_thunk(self, *args, **kwargs)

    COp.make_c_thunk, VMLinker.make_vm = hook, _without_c_loop(VMLinker.make_vm)
    if compute_test_value := getattr(pytensor.graph.op, "compute_test_value", None):  # until 2.38
        pytensor.graph.op.compute_test_value = _deferring(True)(compute_test_value)
    for op_class in (scans.Scan, OpFromGraph):
        op_class.make_thunk = _deferring_inside(op_class.make_thunk)

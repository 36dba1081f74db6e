"""Compile a graph with and without the plugin, and look inside the result."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.rewriting.elemwise import FusionOptimizer
from pytensor.tensor.sort import SortOp as StockSort

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from pytensor_fastpath.compiler.codegen import loading

MODES = {
    "python": Mode("py", "fast_run").excluding("fusion"),
    "c": Mode("cvm", "fast_run"),
    "cvm": Mode("cvm", "fast_run"),
    "numba": "NUMBA",
    "jax": "JAX",
    # With PyTensor's own linkers, which call each Op's C or Numba form.
    "stock numba": get_mode("NUMBA").excluding("fastpath_linker"),
    "stock cvm": Mode("cvm", "fast_run").excluding("fastpath_linker"),
}
LITERAL = Mode("py", None)
COMPILER = pytensor.config.cxx


def _function(inputs, outputs, mode, function=pytensor.function):
    # Inner graphs would go to the C compiler even in a Python mode, which takes long.
    interpreted = mode in (MODES["python"], LITERAL)
    # On 2.38 a scan's step ignores the mode, and a fused formula is slow to interpret.
    unfused = (
        patch.object(FusionOptimizer, "apply", lambda *_: None) if interpreted else nullcontext()
    )
    # There it would get all rewrites, ours too, though the literal graph is to have none.
    literal_steps = (
        patch("pytensor.scan.op.Mode", lambda *_, **__: Mode("vm", None))
        if mode is LITERAL and compat.VERSION < (3,)
        else nullcontext()
    )
    flags = pytensor.config.change_flags(cxx="" if interpreted else COMPILER)
    with flags, unfused, literal_steps:
        return function(inputs, outputs, mode=mode, on_unused_input="ignore")


def compiled(inputs, outputs, backend="python", function=pytensor.function):
    """On "c" nothing is fused, so that each Op of ours runs its own kernel."""
    mode = MODES["c"].excluding("fusion") if backend == "c" else MODES[backend]
    return _function(inputs, outputs, mode, function)


def literal(inputs, outputs):
    """Runs the graph as written, with no rewrites at all."""
    return _function(inputs, outputs, LITERAL)


def nodes(fgraph):
    for node in fgraph.toposort():
        yield node
        if hasattr(node.op, "inner_outputs"):
            yield from nodes(node.op.fgraph)


def fused_nodes(fn):
    """Also those that the kernels stand for."""
    found = list(nodes(fn.maker.fgraph))
    for node in found:
        if hasattr(node.op, "subgraph"):
            found += toposort(node.op.subgraph.graph()[1])
    return found


def ops_in(fn):
    """Also those within inner graphs. A fused kernel counts as the Ops that it stands for."""
    found = [node.op for node in fn.maker.fgraph.toposort()]
    for op in found:
        op = getattr(op, "core_op", op)
        if hasattr(op, "subgraph"):
            found += [step[0] for step in op.subgraph.steps]
            continue
        if hasattr(op, "inner_outputs"):
            found += [node.op for node in op.fgraph.toposort()]
        yield op


def op_paths(fn):
    return [f"{type(op).__module__}.{type(op).__name__}" for op in ops_in(fn)]


def our_ops(fn, guards=False):
    names = {path.rpartition(".")[2] for path in op_paths(fn) if "fastpath" in path}
    return names if guards else names - {"StrideGuard"}


def _types(fn):
    """Of the constants, those in fused kernels too, and of the nodes' results."""
    constants, computed = [], []
    for node in nodes(fn.maker.fgraph):
        constants += [x.type for x in node.inputs if isinstance(x, Constant)]
        computed += [x.type for x in node.outputs]
        if hasattr(node.op, "subgraph"):
            constants += [kind for kind, _ in node.op.subgraph.constants]
    return constants, computed


def largest_array(fn):
    """The most elements that a constant or an intermediate of static shape holds."""
    shapes = (getattr(kind, "shape", ()) for kinds in _types(fn) for kind in kinds)
    return max((int(np.prod(shape)) for shape in shapes if None not in shape), default=0)


def assert_same(got, expected, rtol=None):
    for a, b in zip(got, expected, strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.dtype.kind != "f":
            np.testing.assert_array_equal(a, b)
            continue
        tolerance = rtol or (1e-11 if b.dtype == "float64" else 1e-5)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale)


def check(values, outputs, backend="python", rtol=None):
    """Compile, and compare with the literal graph. `values` maps each input to its value."""
    inputs, arrays = list(values), list(values.values())
    before = [np.copy(array) for array in arrays]
    fn = compiled(inputs, outputs, backend)
    got = fn(*arrays)
    np.testing.assert_equal(arrays, before)
    assert_same(got, literal(inputs, outputs)(*arrays), rtol)
    return fn


class SortOp(StockSort):
    """A user's subclass, which the compiler does not translate. It has stock's Numba form."""


def foreign_sort(x, axis=-1):
    node = pt.sort(x, axis).owner
    return SortOp(*node.op._props())(*node.inputs)


def with_gradient(out, *wrt):
    return [out, *pt.grad(pt.sin(out).sum(), wrt)]


def like(value, static=True):
    """A new input for `value`."""
    value = np.asarray(value)
    return pt.tensor(dtype=value.dtype.name, shape=value.shape if static else (None,) * value.ndim)


def reasons(outputs, backend="python"):
    with pytensor.config.change_flags(cxx=COMPILER):
        declined = fastpath.explain(outputs, MODES[backend]).declined
    return " ".join(f"{remark.message} {remark.remedy}" for remark in declined)


@contextmanager
def no_new_machine_code():
    """Every kernel that runs within must have run in this process before."""
    before = set(loading._loaded)
    yield
    assert set(loading._loaded) == before


def run_python(code, **environment):
    """Run code in a fresh interpreter, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def most_axes(fn):
    """The most axes that an intermediate varies along."""
    outputs = (x for node in nodes(fn.maker.fgraph) for x in node.outputs)
    return max(sum(n != 1 for n in getattr(x.type, "shape", ())) for x in outputs)

"""The base of every Op that runs a native program, and its form for C."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from pytensor.graph.basic import Apply
from pytensor.link.c.op import COp
from pytensor.link.c.type import Generic

from pytensor_fastpath.compat import CompatibleOp
from pytensor_fastpath.compiler.frontend.calls import signature_of
from pytensor_fastpath.compiler.runtime.programs import KernelSource, NativeProgram, program_of
from pytensor_fastpath.link.launching import Cells, launcher

_CALL = """
{{
    PyObject* inputs = Py_BuildValue("[{input_cells}]"{inputs});
    PyObject* outputs = Py_BuildValue("[{output_cells}]"{nones});
    PyObject* done =
        inputs && outputs ? PyObject_CallFunctionObjArgs({launch}, inputs, outputs, NULL) : NULL;
    PyArrayObject** targets[] = {{{targets}}};
    for (Py_ssize_t n = 0; done && n < PyList_GET_SIZE(outputs); n++) {{
        Py_XDECREF(*targets[n]);
        *targets[n] = (PyArrayObject*) PySequence_GetItem(PyList_GET_ITEM(outputs, n), 0);
    }}
    Py_XDECREF(inputs);
    Py_XDECREF(outputs);
    Py_XDECREF(done);
    if (!done) {{ {fail} }}
}}
"""


class _Launch(NamedTuple):
    """Launches a node's program. Unlike a launcher it can be pickled, as `CLinker` requires."""

    node: Apply

    def __call__(self, inputs: Any, outputs: Any) -> None:
        self.node.op.thunk(self.node, inputs, outputs)()


class NativeOp(CompatibleOp, COp):
    """Subclasses give `source`, and a NumPy reference in `perform`."""

    params_type = Generic()
    remarks: tuple[Any, ...] = ()  # from the rules that made this instance, for `explain`

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "remarks"}

    def source(self, node: Apply) -> KernelSource:
        """The kernel's arguments are the node's inputs, and its results the outputs."""
        raise NotImplementedError

    def program(self, node: Apply) -> NativeProgram:
        return program_of(self.source(node), signature_of(node))

    def program_key(self, node: Apply) -> str:
        """A cache key that holds across processes: nodes with equal keys compute the same."""
        return repr((self.source(node).key, signature_of(node)))

    def thunk(self, node: Apply, *cells: Cells) -> Callable[[], Any]:
        """Runs the program on the lists of cells that `launcher` describes."""
        return partial(launcher(self.program(node)), *cells)

    def make_c_thunk(self, node: Apply, storage_map: Any, *unused: Any) -> Callable[[], None]:
        """A thunk that calls the program directly, so that no C is compiled."""
        inputs, outputs = ([storage_map[x] for x in side] for side in (node.inputs, node.outputs))
        thunk: Any = self.thunk(node, inputs, outputs)
        thunk.inputs, thunk.outputs, thunk.lazy = inputs, outputs, False
        return thunk

    def get_params(self, node: Apply) -> _Launch:
        return _Launch(node)

    def c_code(
        self, node: Apply, name: str, inputs: Sequence[str], outputs: Sequence[str], sub: Any
    ) -> str:
        """C that calls the launcher, for `CLinker`, which compiles a whole graph as one module."""
        return _CALL.format(
            input_cells="[O]" * len(inputs),
            inputs="".join(f", {x}" for x in inputs),
            output_cells="[O]" * len(outputs),
            nones=", Py_None" * len(outputs),
            targets=", ".join(f"&{x}" for x in outputs),
            launch=sub["params"],
            fail=sub["fail"],
        )

    def c_code_cache_version(self) -> tuple[int, ...]:
        return (1,)

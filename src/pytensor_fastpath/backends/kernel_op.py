"""The base of every Op whose C and Numba forms come from one kernel."""

from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.backends import cpp
from pytensor_fastpath.backends.specialise import Program
from pytensor_fastpath.compat import PortableOp

_CALL = """
try {{
    fastpath::Arena arena;
    PyArrayObject* result = fastpath::{function}(arena, {arguments}).array;
    Py_XDECREF({output});
    {output} = result;
}} catch (const fastpath::Failure& failure) {{
    if (failure.type) PyErr_SetString(failure.type, failure.message);
}}
if (PyErr_Occurred()) {{ {fail} }}
"""


def digest(*sources: str) -> str:
    """A cache key that changes whenever the code does."""
    return sha256("\0".join(sources).encode()).hexdigest()


@cache
def _runtime() -> str:
    return Path(__file__).with_name("runtime.hpp").read_text()


def c_view(variable: Variable, name: str) -> str:
    element = "bool_" if variable.dtype == "bool" else variable.dtype
    return f"fastpath::Array<fastpath::np::{element}, {variable.ndim}, false>::of({name})"


class KernelOp(PortableOp):
    """An Op with one output. Subclasses give `program`, and a NumPy reference in `perform`."""

    # Unless this is set, a compiler may reorder float sums, which lets it vectorise them.
    keeps_order = False

    def program(self, node: Apply) -> Program:
        """The kernel, which takes the node's inputs and returns its output."""
        raise NotImplementedError

    def c_support_code(self, **kwargs: Any) -> list[str]:
        return [_runtime()]

    def c_support_code_apply(self, node: Apply, name: str) -> str:
        functions = cpp.translate(self.program(node))
        return f"namespace fastpath {{ namespace {name} {{\n{functions}\n}} }}"

    def c_code(
        self, node: Apply, name: str, inputs: Sequence[str], outputs: Sequence[str], sub: Any
    ) -> str:
        entry = self.program(node).entry
        arguments = [c_view(*pair) for pair in zip(node.inputs, inputs, strict=True)]
        return _CALL.format(
            function=f"{name}::{entry.name}",
            arguments=", ".join(arguments),
            output=outputs[0],
            fail=sub["fail"],
        )

    def c_compile_args(self, **kwargs: Any) -> list[str]:
        reordering = ["-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math"]
        return ["-std=c++17", *([] if self.keeps_order else reordering)]

    def c_no_compile_args(self, **kwargs: Any) -> list[str]:
        return ["-fno-exceptions"]

    def c_code_cache_version_apply(self, node: Apply) -> tuple[str]:
        return (digest(_runtime(), _CALL, cpp.translate(self.program(node))),)

"""The base of every Op whose C and Numba forms come from one kernel."""

from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.link.c.cmodule import GCC_compiler
from pytensor.link.c.op import COp

from pytensor_fastpath.compat import CompatibleOp
from pytensor_fastpath.link import cpp
from pytensor_fastpath.link.specialise import Program

_CALL = """
try {{
    fastpath::Arena arena;
    auto results = fastpath::{function}(arena, {arguments});
    PyArrayObject** outputs[] = {{{outputs}}};
    for (size_t n = 0; n < results.size(); n++) {{
        Py_INCREF(results[n]);
        Py_XDECREF(*outputs[n]);
        *outputs[n] = results[n];
    }}
}} catch (const fastpath::Failure& failure) {{
    if (failure.type) PyErr_SetString(failure.type, failure.message);
}}
if (PyErr_Occurred()) {{ {fail} }}
"""

_STRICT = (
    *("-fno-fast-math", "-fno-unsafe-math-optimizations", "-fno-finite-math-only"),
    *("-fno-associative-math", "-fno-reciprocal-math", "-fsigned-zeros", "-ffp-contract=off"),
    "-fno-single-precision-constant",
    # These change no result, and loops with a choice or a root are vectorised only with them.
    *("-fno-math-errno", "-fno-trapping-math"),
)


def digest(*sources: str) -> str:
    """A cache key that changes whenever the code does."""
    return sha256("\0".join(sources).encode()).hexdigest()


@cache
def _runtime() -> str:
    return Path(__file__).with_name("runtime.hpp").read_text()


def c_view(variable: Variable, name: str) -> str:
    element = "bool_" if variable.dtype == "bool" else variable.dtype
    return f"fastpath::Array<fastpath::np::{element}, {variable.ndim}, false>::of({name})"


class StrictCompiler(GCC_compiler):
    """Ends the command line with IEEE arithmetic, which overrides the user's and other Ops' flags.

    Kernels test for NaN by `x != x`, and their sums keep the written order.
    """

    @staticmethod
    def compile_args(march_flags: bool = True) -> list[str]:
        return [*GCC_compiler.compile_args(march_flags), *_STRICT]


class KernelOp(CompatibleOp, COp):
    """Subclasses give `program`, and a NumPy reference in `perform`."""

    remarks: tuple[Any, ...] = ()  # of the rules that put this very Op in a graph, for `explain`

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "remarks"}

    def program(self, node: Apply) -> Program:
        """The kernel, which takes the node's inputs and returns its output, or a tuple of them."""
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
            outputs=", ".join(f"&{output}" for output in outputs),
            fail=sub["fail"],
        )

    def c_compile_args(self, **kwargs: Any) -> list[str]:
        return ["-std=c++17", "-fopenmp-simd"]

    def c_compiler(self) -> type:
        return StrictCompiler

    def c_no_compile_args(self, **kwargs: Any) -> list[str]:
        return ["-fno-exceptions"]

    def c_code_cache_version_apply(self, node: Apply) -> tuple[str]:
        return (digest(_runtime(), _CALL, cpp.translate(self.program(node))),)

"""The Op that takes the dense factor in those calls which the filter does not suit."""

import threading
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Apply, Variable
from scipy.linalg import solve_triangular

from pytensor_fastpath.compiler.frontend.branches import only_if
from pytensor_fastpath.compiler.frontend.calls import array_type
from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.kernels import Signature
from pytensor_fastpath.compiler.runtime.python_calls import PythonProgram
from pytensor_fastpath.link.graph_op import TranslatedOp
from pytensor_fastpath.rewrites.framework import remarks
from pytensor_fastpath.rewrites.framework.passes import FORCED
from pytensor_fastpath.rewrites.series.filters import floor_error
from pytensor_fastpath.rewrites.series.ops import (
    Layout,
    SeriesCovariance,
    SeriesFactor,
    SeriesOp,
    dense_graph,
    terms_of,
)

# Above these values of `floor_error`, a call takes the dense factor. At a tenth of them, so would
# 2,000 noisy points within one length scale, or a latent process at 1,000 points within three.
_LARGEST_SOLVE_ERROR, _LARGEST_PRODUCT_ERROR = 1e-6, 1e-5
# Here a dense gradient takes seconds and gigabytes. With more points, the filter serves each call.
MOST_DENSE_POINTS = 5_000
# PyTensor's compiles change its global flags, so chains that run in threads take turns.
_compiling = threading.RLock()


def lacks_digits(op: SeriesFactor, inputs: Sequence[Variable]) -> Variable | None:
    """Whether a call needs the dense factor for its digits. None if no call will."""
    times, noise, *numbers, _ = inputs
    has_floor = any(is_sharp for _, is_sharp in op.layout)
    if not has_floor or (times.type.shape[0] or 0) > MOST_DENSE_POINTS:
        return None
    error = floor_error(times, noise, terms_of(op.layout, numbers), op.solves)
    limit = _LARGEST_SOLVE_ERROR if op.solves else _LARGEST_PRODUCT_ERROR
    return (error > limit) & (times.shape[0] <= MOST_DENSE_POINTS)


class FilterOrDense(TranslatedOp):
    """(needs_dense, *an Op's inputs, *the filter's values of the outputs that are `read`) -> those

    Until a call needs it, the dense form costs no compile and no memory.
    """

    __props__ = ("op", "read")

    def __init__(self, op: SeriesOp, read: tuple[int, ...]) -> None:
        self.op, self.read = op, read

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [x.type() for x in inputs[-len(self.read) :]])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return list(shapes[-len(self.read) :])


class _LazyFunction:
    """Is compiled at its first call. Chains in threads must not share a function's storage."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self._graph, self._idle = (inputs, outputs), list[Any]()

    @cached_property
    def _original(self) -> Any:
        mode = Mode("numba", "fast_run").including(FORCED).excluding("fastpath_series")
        return pytensor.function(*self._graph, mode, on_unused_input="ignore")

    def __call__(self, *arrays: Any) -> Any:
        try:
            function = self._idle.pop()
        except IndexError:
            with _compiling, remarks.suppress_remarks():
                function = self._original.copy()
        results = function(*arrays)
        self._idle.append(function)
        return results


@cache
def _factorisation(layout: Layout, count: int) -> Any:
    inputs = [pt.dvector(), pt.dvector(), *(pt.dscalar() for _ in range(count))]
    [matrix] = SeriesCovariance(layout).decompose(*inputs)
    return _LazyFunction(inputs, [pt.linalg.cholesky(matrix).T])


@lru_cache(maxsize=1)
def _factor(layout: Layout, *buffers: bytes) -> Any:
    """The last one is kept, since a graph may apply it several times, as a conditional does."""
    times, noise, *numbers = (np.frombuffer(x).copy() for x in buffers)
    return _factorisation(layout, len(numbers))(times, noise, *(x[0] for x in numbers))[0].T


class _DenseForm:
    """An Op's dense form as a function, and a program by which kernels call it."""

    def __init__(self, op: SeriesOp, read: tuple[int, ...], *types: Any) -> None:
        graph = dense_graph(op, types, read)
        self.op, self.read, self._gradient = op, read, _LazyFunction(*graph)
        sides = (tuple(array_type(x.type) for x in side) for side in graph)
        self.program = PythonProgram(self, Signature(*sides))

    def __call__(self, *arrays: Any) -> list[Any]:
        if not isinstance(self.op, SeriesFactor):
            return [np.asarray(x, order="C") for x in self._gradient(*arrays)]
        *covariance, x = arrays
        factor = _factor(self.op.layout, *(y.tobytes() for y in covariance))
        solve = partial(solve_triangular, lower=True, check_finite=False)
        results = factor.diagonal(), solve(factor, x) if self.op.solves else factor @ x
        return [np.array(results[k], order="C") for k in self.read]


_dense_form = cache(_DenseForm)


@translates(FilterOrDense)
def _filter_or_dense(node: Apply, op: FilterOrDense, needs_dense: v.Value, *args: v.Value) -> Any:
    operands, filtered = args[: -len(op.read)], args[-len(op.read) :]
    types = (x.type for x in node.inputs[1 : -len(op.read)])
    general = (x.clone(shape=[1 if n == 1 else None for n in x.shape]) for x in types)
    program = _dense_form(op.op, op.read, *general).program
    dense = v.call(program, operands, [(x.shape, x.dtype) for x in filtered])
    pairs = zip(only_if(needs_dense, dense, operands), filtered, strict=True)
    return [v.elementwise("select", needs_dense, *pair) for pair in pairs]

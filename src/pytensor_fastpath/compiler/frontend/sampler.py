"""Calls the kernels that draw. A generator is the address of its state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import nan, prod
from typing import Any

from pytensor_fastpath.compiler.frontend.vector_laws import EXACT, PARTIAL, Uniforms, as_vectors
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_supported
from pytensor_fastpath.compiler.ir.lengths import Shape
from pytensor_fastpath.compiler.ir.tensors import Value, compare, elementwise, select
from pytensor_fastpath.compiler.library import draws
from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise

# From these lengths, an exact and a partial formula repay their compile in a few thousand calls.
_LEAST_FOR_EXACT, _LEAST_FOR_PARTIAL = 2**9, 2**11
_COUNTS = ("poisson", "geometric", "negative_binomial", "binomial", "hypergeometric")
# These routines draw a gamma variate, whose loop may never end for a negative first parameter.
_NEED_A_SHAPE = ("gamma", "standard_gamma", "standard_t", "negative_binomial")

_uses_lanes: ContextVar[bool] = ContextVar("fastpath_draws_in_lanes", default=False)


@contextmanager
def in_lanes() -> Iterator[None]:
    """Kernels that are compiled in this block draw long arrays by formulas, in vector lanes.

    Others keep NumPy's numbers, since people simulate their data from a seed.
    """
    token = _uses_lanes.set(True)
    try:
        yield
    finally:
        _uses_lanes.reset(token)


class Sampler:
    """Draws arrays for one batch of parameters, one after the other.

    A kernel raises only at its end. So a routine must never get a parameter that makes it hang,
    even if a check has refused that parameter.
    """

    def __init__(self, generator: Value, batch: Shape) -> None:
        self.generator, self.batch = generator, batch

    def __call__(self, routine: str, *parameters: Any, core: Shape = ()) -> Value:
        """Draws an array by the law of NumPy's routine. Its axes are the batch and `core`."""
        shape = (*self.batch, *core)
        values = [x if isinstance(x, Value) else v.constant(float(x)) for x in parameters]
        if routine in _NEED_A_SHAPE:
            values[0] = select(compare("lt", values[0], 0), nan, values[0])
        if _uses_lanes.get() and routine in EXACT and prod(shape) >= _LEAST_FOR_EXACT:
            return EXACT[routine](self._uniforms(shape), *values)
        if _uses_lanes.get() and routine in PARTIAL and prod(shape) >= _LEAST_FOR_PARTIAL:
            marked = PARTIAL[routine](self._uniforms(shape), *values)
            return self._one_by_one(routine, values, shape, marked)
        return self._one_by_one(routine, values, shape)

    def _uniforms(self, shape: Shape) -> Uniforms:
        return Uniforms(self._one_by_one("standard_uniform", [], (Uniforms.SEEDS,)), shape)

    def _one_by_one(
        self, routine: str, parameters: Sequence[Value], shape: Shape, marked: Value | None = None
    ) -> Value:
        """Calls NumPy's routine for each entry, or for those that are negative in `marked`."""
        a, b, c, *_ = *parameters, *[v.constant(0.0)] * 3
        vectors = as_vectors(shape, a, b, c if marked is None else marked)
        source = specialise(
            draws.draw, is_binomial=routine == "binomial", is_redraw=marked is not None
        )
        dtype = "int64" if routine in _COUNTS else "float64"
        return v.reshape(self.call(source, routine, vectors, (prod(shape),), dtype), shape)

    def integers(self, least: Value, span: Value) -> Value:
        """Whole numbers from `least` to `least + span`. Shared bounds take one call of NumPy."""
        is_shared, total = least.size == 1 and span.size == 1, prod(self.batch)
        bounds = [v.reshape(x, [1]) if is_shared else self.members(x) for x in (least, span)]
        shape = (1, total) if is_shared else (total, 1)
        args = *bounds, v.constant(shape[1], "int64")
        drawn = self.call(specialise(draws.integers), "bounded_uint64_fill", args, shape, "int64")
        return v.reshape(drawn, self.batch)

    def call(
        self, source: KernelSource, routine: str, args: Sequence[Value], shape: Shape, dtype: str
    ) -> Value:
        """The result of a kernel that takes the generator, the routine's address and `args`."""
        operands = self.generator, address_of(routine), *args
        self.generator, drawn = v.call(source, operands, [((), "int64"), (shape, dtype)])
        return drawn

    def members(self, x: Value) -> Value:
        """The parameter with one leading axis, which has an entry for each member of the batch."""
        count, core = prod(self.batch), x.shape[len(self.batch) :]
        if all(n == 1 for n in x.shape[: len(self.batch)]):
            return v.broadcast(v.reshape(x, core), (count, *core))
        return v.reshape(v.broadcast(x, (*self.batch, *core)), (count, *core))


def address_of(routine: str) -> Value:
    address = draws.routine_address(routine)
    require_supported(address, "NumPy does not export its distributions")
    return v.constant(address, "int64")


def probability(p: Value) -> Value:
    """`p` within 0 and 1. NaN becomes 0."""
    return select(compare("lt", 0, p), elementwise("minimum", p, 1), 0)

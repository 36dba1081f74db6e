"""Calls the kernels that draw. A generator is the address of its state."""

from collections.abc import Sequence
from functools import partial
from math import nan, prod
from typing import Any

from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_supported
from pytensor_fastpath.compiler.ir.lengths import Shape
from pytensor_fastpath.compiler.ir.tensors import Value, compare, elementwise
from pytensor_fastpath.compiler.library import draws
from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise

add, sub, mul, div, select = (
    partial(elementwise, name) for name in ("add", "sub", "mul", "div", "select")
)

_COUNTS = ("poisson", "geometric", "negative_binomial", "binomial", "hypergeometric")
# These routines draw a gamma variate, whose loop may never end for a negative first parameter.
_NEED_A_SHAPE = ("gamma", "standard_gamma", "standard_t", "negative_binomial")


class Sampler:
    """Draws arrays for one batch of parameters, one after the other.

    A kernel raises only at its end. So a routine must never get a parameter that makes it hang,
    even if a check has refused that parameter.
    """

    def __init__(self, generator: Value, batch: Shape) -> None:
        self.generator, self.batch = generator, batch

    def __call__(self, routine: str, *parameters: Any, core: Shape = ()) -> Value:
        """Calls NumPy's routine for each entry of an array. Its axes are the batch and `core`."""
        count = prod(shape := (*self.batch, *core))
        padded = [
            x if isinstance(x, Value) else v.constant(float(x)) for x in (*parameters, 0, 0, 0)
        ]
        if routine in _NEED_A_SHAPE:
            padded[0] = select(compare("lt", padded[0], 0), nan, padded[0])
        vectors = [
            v.broadcast(v.reshape(x, ()), [count])
            if x.size == 1
            else v.reshape(v.broadcast(x, shape), [count])
            for x in padded[:3]
        ]
        source = specialise(draws.draw, is_binomial=routine == "binomial")
        dtype = "int64" if routine in _COUNTS else "float64"
        return v.reshape(self.call(source, routine, vectors, (count,), dtype), shape)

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


def all_of(*conditions: Value) -> Value:
    return elementwise("and", *conditions)


def probability(p: Value) -> Value:
    """`p` within 0 and 1. NaN becomes 0."""
    return select(compare("lt", 0, p), elementwise("minimum", p, 1), 0)

"""The matrix exponential, and the block matrix by which PyTensor differentiates it."""

from math import prod
from typing import Any

from pytensor.graph.basic import Apply

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.frontend.factorisations import square_floats
from pytensor_fastpath.compiler.frontend.stacks import call_on_stacks
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.library.exponentials import exponential
from pytensor_fastpath.compiler.runtime.programs import specialise


def _halves(x: Value, axis: int) -> tuple[Value, ...]:
    """The two arrays of one shape that `x` joins along an axis, if that is how it was made."""
    is_pair = x.op == o.Concatenate(x.ndim + axis) and len(x.args) == 2
    return x.args if is_pair and x.args[0].shape == x.args[1].shape else ()


def _derivative_blocks(x: Value) -> tuple[Value, Value] | None:
    """`a` and `e`, if `x` is `[[a, e], [0, a]]`."""
    match [block for row in _halves(x, -2) for block in _halves(row, -1)]:
        case [a, e, zero, again] if a is again and v.is_zero(zero):
            return a, e
    return None


def _exponential_parts(*operands: Value) -> list[Value]:
    """The exponential of the first operand, and its derivative in the direction of a second."""
    a, parts = operands[0], len(operands)
    batch, n = a.shape[:-2], a.shape[-1]
    source = specialise(exponential, rows=n if costs.is_worth_lanes(n, prod(batch)) else None)
    [entries] = call_on_stacks(source, 2, operands, ((parts * n * n,), a.dtype))
    stacked = v.reshape(entries, (*batch, parts * n, n))
    return [v.take_along(stacked, -2, k * n, (k + 1) * n) for k in range(parts)]


@translates(*compat.linalg_ops("Expm"), is_batched=True)
def _expm(node: Apply, op: Any, x: Value) -> Value:
    if (x := square_floats(x, node)).shape[-1] == 1:
        return v.elementwise("exp", x)
    if (blocks := _derivative_blocks(x)) is None:
        return _exponential_parts(x)[0]
    # A product of such matrices takes three products of blocks, in place of eight.
    value, derivative = _exponential_parts(*blocks)
    rows = (value, derivative), (v.zeros(value.shape, x.dtype), value)
    return v.join([v.join(row, -1) for row in rows], -2)

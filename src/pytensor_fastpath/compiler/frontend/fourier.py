"""Real FFTs, by NumPy's routines. As in stock, a complex number is a last axis of length 2."""

from collections.abc import Sequence
from math import prod
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.tensor.fft import IRFFTOp, RFFTOp

from pytensor_fastpath.compiler.frontend.dispatch import batches_as_declared, translates
from pytensor_fastpath.compiler.frontend.stacks import numpy_routine
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_at_most, require_supported, same
from pytensor_fastpath.compiler.ir.integers import static_ints
from pytensor_fastpath.compiler.ir.lengths import Length
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.library.fourier import transform
from pytensor_fastpath.compiler.runtime.programs import specialise


def _along(x: Value, axis: int, length: Length, name: str, is_forward: bool) -> Value:
    parts = 1 if name == "irfft" else 2
    routine = numpy_routine(name, x.dtype)
    source = specialise(transform, routine=routine, is_forward=is_forward, parts=parts)
    before, after = x.shape[:axis], x.shape[axis + 1 : -1]
    folded = v.reshape(x, (prod(before), x.shape[axis], prod(after), x.shape[-1]))
    shape = prod(before), length, prod(after), parts
    [y] = v.call(source, [folded, v.constant(length, "int64")], [(shape, x.dtype)])
    return v.reshape(y, (*before, length, *after, parts))


def real_fft(x: Value, lengths: Sequence[Length]) -> Value:
    """The transform of the last axes, which are first cut or padded to these lengths."""
    name = "rfft_n_odd" if lengths[-1] % 2 == 1 else "rfft_n_even"
    y = _along(v.reshape(x, (*x.shape, 1)), x.ndim - 1, lengths[-1] // 2 + 1, name, True)
    for axis, n in enumerate(lengths[:-1], x.ndim - len(lengths)):
        y = _along(y, axis, n, "fft", True)
    return y


def inverse_real_fft(x: Value, lengths: Sequence[Length]) -> Value:
    """The inverse of `real_fft`, times the product of the lengths."""
    for axis, n in enumerate(lengths[:-1], x.ndim - 1 - len(lengths)):
        x = _along(x, axis, n, "fft", False)
    y = _along(x, x.ndim - 2, lengths[-1], "irfft", False)
    return v.reshape(y, y.shape[:-1])


@translates(RFFTOp, IRFFTOp, is_batched=True)
def _fft(node: Apply, op: Any, x: Value, shape: Value) -> Value:
    is_inverse = isinstance(op, IRFFTOp)
    require_supported(x.dtype[0] == "f", "it transforms integers")
    require_supported(shape.size == shape.shape[-1], "a size or a bound is unknown")
    batches_as_declared(node, x, shape)
    lengths = static_ints(shape).ravel().tolist()
    for n in (x.size, len(lengths), *lengths):
        require_at_most(1, n)
    require_at_most(len(lengths), x.ndim - is_inverse)
    if not is_inverse:
        return real_fft(x, lengths)
    same(x.shape[-1], 2)
    return inverse_real_fft(x, lengths)

"""Products of matrices so small that a call of BLAS would cost more than their arithmetic.

A block of the result stays in registers while the rows of the right operand pass by.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.ir.expressions import Operand, constant, load, muladd
from pytensor_fastpath.compiler.ir.statements import Builder
from pytensor_fastpath.compiler.ir.strided import StridedArray
from pytensor_fastpath.compiler.subset.language import Array, KernelParams, primitive, result

# The registers that hold a block's operands, not its sums; and the most vectors in a block's row.
_SPARE_REGISTERS, _MOST_VECTORS = 4, 3


class BlockParams(KernelParams):
    lengths: tuple[int, int, int]  # rows, inner, columns


def _block(
    code: Builder,
    operands: Sequence[StridedArray],
    rows: Sequence[Operand],
    columns: Sequence[int],
    width: int,
) -> None:
    a, b, out = operands
    zero = constant(0, out.buffer.dtype)
    sums = {(i, j): code.variable("sum", zero, width) for i in rows for j in columns}
    with code.loop("k", 0, b.shape[0]) as k:
        for (i, j), total in sums.items():
            left = load(a.buffer, a.offset + i * a.strides[0] + k * a.strides[1])
            right = load(b.buffer, b.offset + k * b.strides[0] + j, width)
            code.assign(total, muladd(left, right, total))
    for (i, j), total in sums.items():
        code.store(out.buffer, out.offset + i * out.strides[0] + j, total)


@primitive
def _multiply(tracer: Any, a: StridedArray, b: StridedArray, out: StridedArray) -> None:
    """The rows of `b` are contiguous. The last vector of a row overlaps the one before it."""
    code, machine, (m, n) = tracer.code, tracer.machine, (x.value for x in out.shape)
    width = min(machine.register_bytes // out.dtype.itemsize, 1 << n.bit_length() - 1)
    starts = [min(j, n - width) for j in range(0, n, width)]
    for columns in np.array_split(starts, -(-len(starts) // _MOST_VECTORS)):
        blocks = -(-m // ((machine.registers - _SPARE_REGISTERS) // len(columns)))
        height = -(-m // blocks)
        with code.loop("i", 0, whole := m - m % height, height) as i:
            _block(code, (a, b, out), [i + r for r in range(height)], columns.tolist(), width)
        if whole < m:
            _block(code, (a, b, out), range(whole, m), columns.tolist(), width)


def blocked_product(a: Array, b: Array) -> None:
    """The product of two stacks of matrices, with any strides."""
    m, k, n = BlockParams.lengths
    out, packed = result(0, (a.shape[0], m, n)), np.empty((k, n), b.dtype)
    for s in range(a.shape[0]):
        if b.strides[2] != 1:
            for i in range(k):
                for j in range(n):
                    packed[i, j] = b[s, i, j]
        _multiply(a[s], b[s, :k] if b.strides[2] == 1 else packed, out[s])

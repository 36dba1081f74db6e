"""The Op that keeps a GPU from rounding the operands of a matrix product."""

from pytensor.compile.builders import OpFromGraph


class FullPrecision(OpFromGraph):
    """Runs its inner graph with matrix products that use all the digits of float32.

    On a GPU, JAX by default rounds a product's operands to three digits. A multiply-then-sum that
    the user wrote keeps them all, so the matrix product that replaces it must too.
    """

"""The Op that keeps a GPU from rounding the operands of a matrix product."""

from pytensor.compile.builders import OpFromGraph


class FullPrecision(OpFromGraph):
    """Its graph, with matrix products that use all the digits of float32.

    On a GPU, JAX by default uses only three. A sum of products that the user wrote uses them all,
    so the matrix product that replaces it must too.
    """

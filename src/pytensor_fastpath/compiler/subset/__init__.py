"""The subset of Python in which kernels are written by hand, and its translation."""

"""Kernels in the Python subset that programs and other kernels call: products, factors, sorting."""

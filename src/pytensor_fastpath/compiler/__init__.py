"""Turns graphs, and kernels written in a subset of Python, into machine code."""

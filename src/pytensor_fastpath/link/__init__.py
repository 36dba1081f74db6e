"""Lets PyTensor run native programs: from Python, from C and from Numba."""

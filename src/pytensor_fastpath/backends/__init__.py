"""One kernel source for Numba and C, and the Op that runs it."""

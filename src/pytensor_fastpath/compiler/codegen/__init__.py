"""From a kernel of the loop compiler to machine code, and the calls of it from C and Numba."""

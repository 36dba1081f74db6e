"""The thresholds of the running sums along chains. `benchmarks/crossover.py` measures them."""

# Chains, recurrences and convolutions pay once a matrix has this many rows, columns and entries.
MIN_SIDE, MIN_PAIRS = 32, 2**13
# A full Toeplitz matrix that multiplies more vectors than this is left to BLAS.
CONVOLVED_VECTORS = 8

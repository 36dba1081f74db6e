"""The thresholds of the running sums along chains. `benchmarks/crossover.py` measures them."""

# Sorting into chains, a recurrence or a convolution pays from these many rows, columns and entries.
MIN_SIDE, MIN_PAIRS = 32, 2**13
# Against more vectors than this, a kernel as long as the series is left to BLAS.
CONVOLVED_VECTORS = 8

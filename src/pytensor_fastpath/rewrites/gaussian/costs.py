"""The thresholds of the Gaussian rules. `benchmarks/crossover.py` measures them."""

# A covariance with fewer rows than this is left alone.
MIN_ROWS = 12
# From this many rows, the Cholesky pullback works on blocks of 32 columns, and below on 16.
WIDE_BLOCKS = 200
# A factor's cotangent of up to this rank is kept as thin factors, and not built as a matrix.
MAX_RANK = 4
# A covariance is evaluated once per distinct entry if at most this share of its entries differ.
MAX_DISTINCT_SHARE = 0.6
# Finding those entries sorts the covariance's constants, so each must be smaller than this.
MAX_SORTED = 2**25
# From this size JAX factorises a Toeplitz matrix in a loop, and not with LAPACK.
MIN_JAX_TOEPLITZ = 64
# A matrix is factorised sparsely from this size, if at most this share of it is not zero.
MIN_SPARSE_ROWS, MAX_SPARSE_SHARE = 24, 0.3


def most_sparse_work(n: int) -> float:
    """The sum of squared column counts from which a sparse factor is no faster than LAPACK."""
    return n**3 / 100 + 2 * n**2

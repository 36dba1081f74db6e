"""The thresholds of the Gaussian rules. `benchmarks/crossover.py` measures them."""

# A covariance with fewer rows than this is left alone.
MIN_ROWS = 12
# The products of a block of columns with the rest go to BLAS. It is twice as wide from this size.
WIDE_BLOCKS = 200
# A cotangent of up to this rank is never built as a matrix.
MAX_RANK = 4
# A kernel is evaluated by distinct entry if those are at most this share of a triangle,
MAX_DISTINCT_SHARE = 0.6
# and if its constants have fewer entries than this, which must all be sorted.
MAX_SORTED = 2**25
# From this size JAX factorises a Toeplitz matrix in a loop, and not with LAPACK.
MIN_JAX_TOEPLITZ = 64
# A matrix is factorised sparsely from this size, if at most this share of it is not zero.
MIN_SPARSE_ROWS, MAX_SPARSE_SHARE = 24, 0.3


def most_sparse_work(n: int) -> float:
    """The sum of its columns' squared lengths at which a sparse factor is no faster than LAPACK."""
    return n**3 / 100 + 2 * n**2

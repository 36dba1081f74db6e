"""The thresholds of the product rules. `benchmarks/crossover.py` measures them."""

# A column with a greater share of entries than this is left to BLAS,
DENSE_COLUMN = 0.25
# and so is a group of columns that is no more than this many times as wide as its layers.
LAYER_IN_DENSE_COLUMNS = 3
# The loop over a row's labels is unrolled. Longer rows are as fast in CSR.
MAX_LAYERS = 12
# A row-wise Kronecker product is taken apart from this many entries, which leave the cache, if
# its factors are this many times smaller.
MIN_KRONECKER, KRONECKER_SAVING = 2**16, 5
# A matrix of this many entries is left for a loop over pairs to compute as it goes.
NEVER_FOLDED = 2**23
# The boolean kernel takes this many vectors in one pass. For more, casting for BLAS can win.
MASK_MAX_VECTORS = 4
# A table of this many entries is summed apart from its zeros, if at most this share is not zero.
MIN_TABLE, TABLE_SHARE = 2**12, 0.2

"""The thresholds of the product rules. `benchmarks/crossover.py` measures them."""

# A column with a greater share of entries than this is left to BLAS,
DENSE_COLUMN = 0.25
# and so is a group of columns that is at most this many times as wide as its fullest row.
LAYER_IN_DENSE_COLUMNS = 3
# The loop over a row's labels is unrolled. Longer rows are as fast in CSR.
MAX_LAYERS = 12
# A row-wise Kronecker product is factorised if it has this many entries, too many for the cache,
# and its factors are this many times smaller.
MIN_KRONECKER, KRONECKER_SAVING = 2**16, 5
# A constant of this many entries is not folded, so that a loop over pairs need not store it.
NEVER_FOLDED = 2**23
# The boolean kernel takes this many vectors in one pass. For more, casting for BLAS can win.
MASK_MAX_VECTORS = 4
# If indicators select more than this share of a matrix's columns, BLAS multiplies them all.
SELECTED_SHARE = 0.25
# Skipping columns needs a copy of the matrix, which is not made beyond this many entries.
MAX_SELECTED = 2**26
# A table of this many entries is summed apart from its zeros, if at most this share is not zero.
MIN_TABLE, TABLE_SHARE = 2**12, 0.2

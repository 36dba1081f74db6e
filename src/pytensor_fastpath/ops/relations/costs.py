"""When keys are compared pair by pair. `benchmarks/crossover.py` measures these."""

# Labelling a key costs this many comparisons: by a hash table, and by a sort and binary search.
LOOKUP, SEARCH = 48, 160
# The cost of labelling a key on JAX, which sorts even to test for equality.
JAX_SEARCH = 48
# The cost of a lookup when matches are listed. Comparisons are then not vectorised, and dearer.
LOOKUP_FOR_PAIRS = 6
# With this many keys known to be on each side, a product and its gradient share one labelling.
LONG_SIDE = 384
# Stock fuses a small comparison well. An equality is rewritten above this many keys on a side,
MIN_KEYS = 8
# and an inequality from this many keys on a side and this many pairs.
MIN_SIDE_TO_SORT, MIN_PAIRS = 64, 2**14

"""When keys are compared pair by pair. `benchmarks/crossover.py` measures these."""

# Labelling one key, by a table or by sorting, costs as much as this many comparisons.
LOOKUP, SEARCH = 48, 160
# The same on JAX, which sorts for both.
JAX_SEARCH = 48
# Listing pairs is not vectorised, so there a table pays sooner.
LOOKUP_FOR_PAIRS = 6
# With this many keys known to be on each side, a product and its gradient share one labelling.
LONG_SIDE = 384
# Stock fuses a comparison of known size with what follows. A kernel matches that with more than
# this many keys on a side for equality, and from these many keys and pairs for order.
MIN_KEYS = 8
MIN_SIDE_TO_SORT, MIN_PAIRS = 64, 2**14

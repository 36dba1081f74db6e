"""When keys are compared pair by pair. `benchmarks/crossover.py` measures these."""

# Labelling one key, by a table or by sorting, costs as much as this many comparisons.
LOOKUP, SEARCH = 48, 160
# The same on JAX, which sorts for both.
JAX_SEARCH = 48
# Listing pairs is not vectorised, so there a table pays sooner.
LOOKUP_FOR_PAIRS = 6
# With this many keys known to be on each side, a product and its gradient share one labelling.
LONG_SIDE = 384

"""Which arrays are worth keeping for a run. `benchmarks/crossover.py` measures these."""

# An array that is computed from the data is always kept if it has fewer entries than this.
ALWAYS_KEPT = 2**13
# An array that is much larger than its data is never kept from this size: 64 MB of float64.
NEVER_KEPT = 2**23

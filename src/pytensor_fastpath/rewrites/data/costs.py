"""Which arrays are worth keeping for a run. `benchmarks/crossover.py` measures these."""

# An array larger than its data is kept, whatever it holds, if it has fewer entries than this,
ALWAYS_KEPT = 2**13
# and never from this size, which is 64 MB of float64.
NEVER_KEPT = 2**23

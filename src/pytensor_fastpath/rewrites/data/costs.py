"""Which arrays are worth keeping for a run. `benchmarks/crossover.py` measures these."""

# An array that is computed from the data is always kept if it has fewer entries than this.
ALWAYS_KEPT = 2**13
# An array that is much larger than its data is never kept from this size: 64 MB of float64.
NEVER_KEPT = 2**23
# Up to these sizes, nutpie's log-density is rewritten without the data, and so once for all fits.
MOST_OPEN_ROWS = 2**10
MOST_OPEN_ENTRIES = 2**13
# Beyond `FEW_ROWS` that slows each step, so a run's rows times its iterations are at most this.
MOST_OPEN_VISITS = 2**21
# Fewer rows than this take no longer than the call around them, even if most of them repeat.
FEW_ROWS = 256

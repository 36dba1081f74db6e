"""The thresholds of the filter. `benchmarks/crossover.py` measures them."""

# From this many points, the filter repays its longer compile within a short sampling run.
MIN_POINTS = 128
# A step's code grows with the square of its states, and beyond this many it compiles for too long.
MAX_STATES = 9

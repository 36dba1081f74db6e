"""The thresholds of the filter. `benchmarks/crossover.py` measures them."""

# From this many points for each state, and for at least two, a short sampling run repays the
# filter's longer compile. That holds even on a grid, where the dense factor takes quadratic time.
POINTS_PER_STATE = 32
# What depends on no parameter is computed in Python, where up to this size LAPACK is the faster.
MAX_FOLDED = 3000
# A step's code grows with the square of its states, and beyond this many it compiles for too long.
MAX_STATES = 9

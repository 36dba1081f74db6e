"""The thresholds of the filter. `benchmarks/crossover.py` measures them."""

# From this many points for each state, and for at least two, a short sampling run repays the
# filter's longer compile. That holds even on a grid, where the dense factor takes quadratic time.
POINTS_PER_STATE = 32
# The factor of a constant covariance is computed once. Below this size, applying it is quicker
# than the filter.
MIN_CONSTANT_POINTS = 400
# On JAX, the filter is slow for this many series at once. A constant factor then beats it up to
# MAX_FOLDED points, and any other up to this many points in all and for each series.
JAX_MANY_SERIES = 24
JAX_MAX_POINTS, JAX_POINTS_PER_SERIES = 1000, 4
# What depends on no parameter is computed in Python, where up to this size LAPACK is the faster.
MAX_FOLDED = 3000
# A step's code grows with the square of its states, and beyond this many it compiles for too long.
MAX_STATES = 9

"""Where a kernel does not repay itself."""

# A kernel copies what stock would view or change in place, which shows from this many entries.
LARGE = 2**12
# Numba inlines the step of a scan that stays stock's, and works in place. In nanoseconds: what a
# kernel there must save, and what it does save for each array and each call of a maths function.
PER_KERNEL, PER_ARRAY, PER_FUNCTION = 1000, 60, 8
# Up to this many entries in a step, a scan that ends on a condition gains from fusion even though
# it then runs twice.
MOST_RECOUNTED = 2**6

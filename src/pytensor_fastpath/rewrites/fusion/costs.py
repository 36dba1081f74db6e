"""Where a kernel does not repay itself."""

# A kernel copies what stock would view or change in place, which shows from this many entries.
LARGE = 2**12
# Numba inlines the step of an unfused scan, and works in place. In nanoseconds: what a kernel
# in such a step must save, and what it saves for each array and each call of a maths function.
PER_KERNEL, PER_ARRAY, PER_FUNCTION = 1000, 60, 8
# Up to this many entries in a step, a scan that ends on a condition gains from fusion even though
# it then runs twice.
MOST_RECOUNTED = 2**6

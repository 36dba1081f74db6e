"""The sizes from which a node stays stock's."""

# A kernel copies what stock would view or change in place, which shows from this many entries.
LARGE = 2**12
# An argument that is not in C order is read where it lies from this many entries, unless the kernel
# runs this many vector instructions for each of them. Otherwise it is copied.
LEAST_READ_IN_PLACE, WORK_TO_HIDE_A_COPY = 2**9, 2**6
# These bound the code, which spells out each label of a row, column of a factor and tap.
MOST_LABELS_IN_A_ROW, LARGEST_FACTOR, LARGEST_LU, MOST_TAPS = 12, 6, 4, 24
# Beyond the cache, the kernels of `cumulative` make fewer passes, and in a better order.
LARGEST_RUNNING_SUM = 2**14
# A scan copies its state in each step, where stock may change a few entries in place.
LARGEST_STATE, MOST_COPIED_PER_CHANGE = 2**10, 2**7
# Numba inlines the step of a scan that stays stock's, and works in place. In nanoseconds: what a
# kernel there must save, and what it does save for each array and each call of a maths function.
PER_KERNEL, PER_ARRAY, PER_FUNCTION = 1000, 60, 8


def beats_blas(rows: int, inner: int, columns: int) -> bool:
    """Whether a product runs faster in the loop of its neighbours than apart from them."""
    least, middle, most = sorted((rows, inner, columns))
    if least == 1:
        return middle <= 32 or middle * most <= 2**14
    return least * middle <= 32 or least * middle * most <= 2**12

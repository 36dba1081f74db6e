"""The sizes from which a node stays stock's."""

# A kernel copies what stock would view or change in place, which shows from this many entries.
LARGE = 2**12
# These bound the code, which spells out each label of a row, column of a factor and tap.
MOST_LABELS_IN_A_ROW, LARGEST_FACTOR, MOST_TAPS = 12, 6, 24
# Beyond the cache, the kernels of `cumulative` make fewer passes, and in a better order.
LARGEST_RUNNING_SUM = 2**14
# A scan copies its state in each step.
LARGEST_STATE = 2**10


def beats_blas(rows: int, inner: int, columns: int) -> bool:
    """Whether a product runs faster in the loop of its neighbours than apart from them."""
    least, middle, most = sorted((rows, inner, columns))
    if least == 1:
        return middle <= 32 or middle * most <= 2**14
    return least * middle <= 32 or least * middle * most <= 2**12

"""The sizes at which a translation changes its method, or a node stays stock's."""

from pytensor_fastpath.compiler.codegen.targets import host
from pytensor_fastpath.compiler.ir.guards import hint
from pytensor_fastpath.compiler.ir.lengths import LONG, Length, Shape

# From this many entries, an argument that is not in C order is read where it lies, not copied.
LEAST_READ_IN_PLACE = 2**9
# These limit code size, as each column of a factor and each tap is unrolled.
LARGEST_FACTOR, LARGEST_LU, MOST_TAPS = 6, 4, 24
# Exponentials run in vector lanes up to this many rows, or a third as many if most lanes stay idle.
LARGEST_EXPONENTIAL = 18
# From this many matrices, of up to this many rows and columns, rotations in lanes beat LAPACK by
# enough to repay their compile.
FEWEST_ROTATED, LARGEST_ROTATED = 8, 8
# Up to this many entries, one LU of Sylvester's whole equation beats the Schur forms.
MOST_SYLVESTER_UNKNOWNS = 25
# With more terms for each pixel, a convolution of images is faster by FFTs.
MOST_TERMS_PER_PIXEL = 225
# For arrays too large for the cache, `RunningSum`'s kernel makes fewer passes, in a better order.
LARGEST_RUNNING_SUM = 2**14
# For a longer argmax, NumPy's one pass beats our two: for the maximum, and then for its index.
LONGEST_ARGMAX = 2**10
# A scan copies its state in each step, where stock may change a few entries in place.
MOST_COPIED_PER_CHANGE = 2**7
# Square matrices up to this size are multiplied in registers, if those hold four floats. Their
# size, unlike another long length, is seldom the data's, so a refit needs no new code.
LARGEST_SQUARE = 64


def is_worth_fusing(rows: Length, inner: Length, columns: Length) -> bool:
    """Whether a product runs faster in the loop of its neighbours than apart from them."""
    least, middle, most = sorted((rows, inner, columns), key=hint)
    if least == 1:
        return middle <= 32 or middle * most <= 2**14
    return least * middle <= 32 or least * middle * most <= 2**7


def fits_registers(lengths: Shape) -> bool:
    """Whether a kernel for just these lengths beats BLAS."""
    if not all(type(n) is int for n in lengths):
        return False
    largest = LARGEST_SQUARE // (1 if host().machine.register_bytes >= 32 else 2)
    is_square = len(set(lengths)) == 1 and lengths[0] <= largest
    return all(1 < n < LONG or is_square for n in lengths)


def is_worth_lanes(rows: Length, count: Length) -> bool:
    """Whether the exponentials of a stack run faster side by side than in turn through BLAS."""
    return type(rows) is int and rows <= LARGEST_EXPONENTIAL // (1 if hint(count) > 4 else 3)


def is_worth_rotating(count: Length, shape: Shape) -> bool:
    is_small = all(type(n) is int and n <= LARGEST_ROTATED for n in shape)
    return is_small and hint(count) >= FEWEST_ROTATED


def is_worth_skipping_zeros(nonzeros: int, entries: int) -> bool:
    return entries >= 2**9 and 0 < 10 * nonzeros <= entries

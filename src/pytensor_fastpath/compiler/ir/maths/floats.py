"""What the vector forms share: the two float formats, polynomials and calls."""

from collections.abc import Sequence
from typing import NamedTuple

from pytensor_fastpath.compiler.ir.expressions import (
    Expr,
    Op,
    Operand,
    as_expr,
    bitcast,
    branch,
    cast,
    muladd,
    select,
    widest,
)


class Format(NamedTuple):
    bits: str  # the unsigned integer of the same width
    mantissa: int  # its number of bits
    bias: int  # of the exponent
    # log(2) in two parts. The first is so short that its product with any exponent is exact.
    ln2: tuple[float, float]
    underflow: float  # exp is zero below this,
    overflow: float  # and infinite at this
    ordinary: float  # up to this size, exp is a normal number
    tiny: float  # a little above the subnormal numbers


FORMATS = {
    "float64": Format(
        "uint64", 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), -746, 710, 700, 1e-300
    ),
    "float32": Format(
        "uint32", 23, 127, (0.693359375, -2.1219444005469057e-4), -104, 89, 86, 1e-36
    ),
}


def named(name: str, *args: Expr) -> Expr:
    """A call of the function with this name in `table.FUNCTIONS`."""
    return Expr(Op.CALL, args, args[0].dtype, widest(args), name)


def foreign(routine: str, *args: Expr) -> Expr:
    """A call of the C library or of SciPy, lane by lane, in float64."""
    wide = tuple(cast(x, "float64") for x in args)
    return cast(Expr(Op.FOREIGN, wide, "float64", widest(args), routine), args[0].dtype)


def except_where(is_rare: Expr, rare: Expr, usual: Expr) -> Expr:
    """A select that computes its rare side only if a lane needs it."""
    return branch(is_rare, select(is_rare, rare, usual), usual)


def polynomial(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """By Estrin's scheme, whose chain of dependent steps is short. The constant comes first."""
    terms: list[Operand] = list(coefficients)
    while len(terms) > 1:
        pairs = [muladd(x, high, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return as_expr(terms[0], x.dtype)


def nearest_whole(x: Expr, scale: float) -> Expr:
    """x * scale, rounded to a whole float by adding and subtracting a large number."""
    no_fraction = 1.5 * 2.0 ** FORMATS[x.dtype].mantissa
    return muladd(x, scale, no_fraction) - no_fraction


def power_of_two(whole: Expr) -> Expr:
    form = FORMATS[whole.dtype]
    biased = whole + (2.0**form.mantissa + form.bias)
    return bitcast(bitcast(biased, form.bits) << form.mantissa, whole.dtype)

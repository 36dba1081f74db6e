"""Vector forms of the error and gamma functions, in float64.

`python -m tests.compiler.coefficients` fits the polynomials.
"""

from math import log, pi

from pytensor_fastpath.compiler.ir.expressions import Expr, Op, apply, muladd, select
from pytensor_fastpath.compiler.ir.maths.floats import except_where, foreign, named, polynomial

_ERF = (
    *(1.1283791670955126, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777),
    *(0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707),
    *(-1.492473690741966e-05, 1.6447424703317362e-06, -1.6208483801871705e-07),
    *(1.3720064546777686e-08, -7.795898827002142e-10),
)
_ERFCX = (
    *(0.27399891525012277, 0.2441371822702205, 0.19330217556630763, 0.13521345782830899),
    *(0.08271289696958106, 0.04350273430997378, 0.0190953787258951, 0.00659251333528659),
    *(0.001528013927356252, 7.023971404404158e-05, -0.00011376324412131493),
    *(-4.420318895616758e-05, -9.085474539335742e-07, 4.715155967402764e-06),
    *(1.1730894595205767e-06, -3.5587254786027525e-07, -2.1090510064839227e-07),
    *(1.858538071376256e-08, 3.062640513773187e-08, 7.955304769237317e-11),
    *(-3.8163851917190945e-09, -1.8056061492473584e-10, 3.0140315157436664e-10),
    1.9860046213777094e-11,
)
_GAMMALN_NEAR_TWO = (
    *(0.42278433509846713, 0.3224670334241132, -0.06735230105319563, 0.02058080842778338),
    *(-0.007385551028935545, 0.002890510330865901, -0.0011927539009983087),
    *(0.0005096695196526673, -0.00022315497746292723, 9.945761692157133e-05),
    *(-4.4923727564247656e-05, 2.050601970174762e-05, -9.45628851510172e-06),
    *(4.3828545383846665e-06, -1.9743106888421067e-06, 9.242852225162277e-07),
    *(-5.811277768921246e-07, 2.7475390051909663e-07),
)
_STIRLING = (
    *(0.08333333333333326, -0.002777777777459096, 0.0007936505833662055),
    *(-0.0005951870494789159, 0.0008360907821978846, -0.0016209110012943666),
)
_DIGAMMA = (
    *(0.08333333333333287, -0.008333333331168558, 0.003968252342841619),
    *(-0.004166217650696842, 0.007519088230747095, -0.017711160415846534),
)


def erfcx_of_positive(x: Expr) -> Expr:
    t = 4 / (x + 4)
    return t * polynomial(muladd(t, 2, -1), _ERFCX)


def _lost_from_square(x: Expr) -> Expr:
    """The rounding error of x * x, which exp would magnify."""
    return select(abs(x) < 30, apply(Op.FMA, x, x, -(x * x)), 0)


def _erfc_of_size(x: Expr) -> Expr:
    scaled = named("erfcx_of_positive", abs(x))
    return named("exp", -(x * x)) * muladd(scaled, -_lost_from_square(x), scaled)


def erfc(x: Expr) -> Expr:
    return select(x < 0, 2 - _erfc_of_size(x), _erfc_of_size(x))


def erf(x: Expr) -> Expr:
    far = apply(Op.COPYSIGN, 1 - _erfc_of_size(x), x)
    return select(abs(x) < 1, x * polynomial(x * x, _ERF), far)


def erfcx(x: Expr) -> Expr:
    scaled = named("erfcx_of_positive", abs(x))
    grown = named("exp", select(x < 0, x * x, 0)) * muladd(_lost_from_square(x), 2, 2)
    return select(x < 0, grown - scaled, scaled)


def lgamma(x: Expr) -> Expr:
    """Stirling's series from 7.5. Below, the recurrence leads to a polynomial around 2."""
    whole, is_large = apply(Op.RINT, x), x >= 7.5
    z = x - whole
    product = select(whole > 2, z + 2, 1)
    for step in range(3, 7):
        product = select(whole > step, product * (z + step), product)
    product = select(whole < 2, select(whole < 1, muladd(x, x, x), x), product)
    logarithm = named("log", select(is_large, x, product))
    small = muladd(z, polynomial(z, _GAMMALN_NEAR_TWO), select(whole < 2, -logarithm, logarithm))
    inverse = 1 / x
    tail = muladd(inverse, polynomial(inverse * inverse, _STIRLING), (log(2 * pi) - 1) / 2)
    usual = select(is_large, muladd(x - 0.5, logarithm - 1, tail), small)
    return except_where(x <= 0, foreign("lgamma", x), usual)


def digamma(x: Expr) -> Expr:
    """The asymptotic series from 8. Below, eight steps of the recurrence make one fraction."""
    is_small = x < 8
    u = x * (x + 7)
    first, second = u * (u + 6), (u + 10) * (u + 12)
    steps = muladd(x, 2, 7) * muladd(muladd(u, 2, 6), second, muladd(u, 2, 22) * first)
    y = select(is_small, x + 8, x)
    inverse = 1 / y
    tail = inverse * muladd(inverse, polynomial(inverse * inverse, _DIGAMMA), 0.5)
    usual = named("log", y) - tail - select(is_small, steps / (first * second), 0)
    return except_where(x <= 0, foreign("scipy.psi", x), usual)

"""One row for each maths function. docs/internals/compiler.md gives their measured errors."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from pytensor_fastpath.compiler.ir.expressions import Expr, Op, cast
from pytensor_fastpath.compiler.ir.iterations import Iteration
from pytensor_fastpath.compiler.ir.maths import (
    arithmetic,
    beta,
    exponentials,
    hypergeometric,
    special,
    trigonometry,
    zeta,
)
from pytensor_fastpath.compiler.ir.maths.floats import foreign, named
from pytensor_fastpath.compiler.ir.traversal import rebuilt, walk

# What a call lane by lane costs, in vector instructions.
LANEWISE = 400
# The number of steps that cost estimates assume for an `Iteration`.
_TYPICAL_STEPS = 10


class Function(NamedTuple):
    meaning: Callable[..., Any]  # for NumPy arrays
    form: Callable[..., Expr]
    cost: int = 0  # in vector instructions. With 0, a call is replaced by its form at once.
    is_float64_only: bool = False  # float32 goes through float64
    is_rare: bool = False  # a rarely called function is never inlined


def _log1mexp(x: Any) -> Any:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _trigamma(x: Any) -> Any:
    return scipy.special.zeta(2, x)


def _round_away(x: Any, xp: Any = np) -> Any:
    return xp.trunc(x) + xp.sign(x) * (abs(x - xp.trunc(x)) >= 0.5)


def _lanewise(meaning: Callable[..., Any], routine: str) -> Function:
    return Function(meaning, partial(foreign, routine))


_IN_C_LIBRARY = (
    *("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("exp2", "log2", "log10"),
)
_IN_SCIPY = (
    *("erfinv", "erfcinv", "ndtri_exp", "owens_t", "gammainc", "gammaincc", "gammaincinv"),
    *("gammainccinv", "betaincinv", "i0", "i0e", "i1", "i1e", "iv", "ive", "kve", "j0", "j1", "jv"),
)
LANE_BY_LANE = ("tgamma", *_IN_C_LIBRARY, *_IN_SCIPY)

FUNCTIONS = {
    "exp": Function(np.exp, exponentials.exp, 22),
    "expm1": Function(np.expm1, exponentials.expm1, 25),
    "log": Function(np.log, exponentials.log, 36),
    "log1p": Function(np.log1p, exponentials.log1p, 40),
    "log1mexp": Function(_log1mexp, exponentials.log1mexp, 60),
    "softplus": Function(partial(np.logaddexp, 0), exponentials.softplus),
    "sigmoid": Function(scipy.special.expit, exponentials.sigmoid),
    "tanh": Function(np.tanh, exponentials.tanh, 34),
    "pow": Function(np.power, arithmetic.power),
    "pow_by_squaring": Function(np.power, arithmetic.power_by_squaring, 60, is_float64_only=True),
    "sin": Function(np.sin, trigonometry.sin, 50),
    "cos": Function(np.cos, trigonometry.cos, 50),
    "erf": Function(scipy.special.erf, special.erf, is_float64_only=True),
    "erfc": Function(scipy.special.erfc, special.erfc, is_float64_only=True),
    "erfcx": Function(scipy.special.erfcx, special.erfcx, is_float64_only=True),
    "lgamma": Function(scipy.special.gammaln, special.lgamma, 105, is_float64_only=True),
    "digamma": Function(scipy.special.digamma, special.digamma, 75, is_float64_only=True),
    "trigamma": Function(_trigamma, zeta.trigamma, 130, is_float64_only=True),
    "zeta": Function(scipy.special.zeta, zeta.zeta, is_float64_only=True),
    "hyp2f1": Function(scipy.special.hyp2f1, hypergeometric.hyp2f1, is_float64_only=True),
    "betainc": Function(scipy.special.betainc, beta.betainc, is_float64_only=True),
    "tgamma": _lanewise(scipy.special.gamma, "tgamma"),
    **{name: _lanewise(getattr(np, name), name) for name in _IN_C_LIBRARY},
    **{name: _lanewise(getattr(scipy.special, name), f"scipy.{name}") for name in _IN_SCIPY},
    "sign": Function(np.sign, arithmetic.sign),
    "round_away": Function(_round_away, arithmetic.round_away),
    "remainder": Function(np.remainder, arithmetic.remainder),
    "floor_divide": Function(np.floor_divide, arithmetic.floor_divide),
    # The parts that the forms above call.
    "exp_of_any": Function(np.exp, exponentials.exp_of_any, 32, is_rare=True),
    "log_of_any": Function(np.log, exponentials.log_of_any, 46, is_rare=True),
    "log1p_of_fraction": Function(np.log1p, exponentials.log1p_of_fraction, 30),
    "erfcx_of_positive": Function(scipy.special.erfcx, special.erfcx_of_positive, 38),
    "zeta_of_positive": Function(scipy.special.zeta, zeta.zeta_of_positive, 900, is_rare=True),
    "general_pow": Function(np.power, exponentials.power, 80, is_float64_only=True),
}


def call(name: str, *args: Expr) -> Expr:
    """The function of that name, on operands of one dtype."""
    function = FUNCTIONS[name]
    return named(name, *args) if function.cost else form_of(name, args)


def form_of(name: str, args: Sequence[Expr]) -> Expr:
    function, dtype = FUNCTIONS[name], args[0].dtype
    wide = "float64" if function.is_float64_only else dtype
    return cast(function.form(*(cast(x, wide) for x in args)), dtype)


def inlined(roots: Sequence[Expr], stop: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """The expressions with forms in place of calls, but not where `stop` holds, or below."""
    new: dict[Expr, Expr] = {}
    for x in walk(roots, stop):
        new[x] = x if stop(x) else rebuilt(x, [new[arg] for arg in x.args])
        if x.op is Op.CALL and not stop(x) and not FUNCTIONS[x.payload].is_rare:
            args = new[x].args
            [new[x]] = inlined([form_of(x.payload, args)], set(args).__contains__)
    return [new[root] for root in roots]


_COSTS = {Op.CONSTANT: 0, Op.VARIABLE: 0, Op.DIV: 8, Op.SQRT: 12, Op.FOREIGN: LANEWISE}


def cost(x: Expr) -> int:
    """The cost of this operation without its operands, in vector instructions."""
    if x.op is Op.REMAINDER and x.is_float:
        return LANEWISE
    if x.op is Op.ITERATE:
        return _cost_of_loop(x.payload.iteration)
    return FUNCTIONS[x.payload].cost if x.op is Op.CALL else _COSTS.get(x.op, 1)


@lru_cache(64)
def _cost_of_loop(iteration: Iteration) -> int:
    return _TYPICAL_STEPS * sum(map(cost, walk(iteration.updates)))

"""The scalar functions of `elementwise.py`, as NumPy and JAX compute them on whole arrays."""

import operator
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.ir.maths.table import FUNCTIONS

Reading = dict[str, Callable[..., Any]]

_OPERATORS = ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "xor")
_NAMESAKES = ("floor", "ceil", "trunc", "rint", "abs", "sqrt", "maximum", "minimum")


def _arithmetic(xp: Any) -> Reading:
    return {
        **{name: getattr(operator, name) for name in _OPERATORS},
        **{name: getattr(xp, name) for name in _NAMESAKES},
        **{"div": operator.truediv, "neq": operator.ne, "sqr": xp.square, "select": xp.where},
        **{"and": operator.and_, "or": operator.or_, "not": operator.invert},
        "to_single": lambda x: x.astype("float32").astype(x.dtype),
    }


@cache
def in_numpy() -> Reading:
    return _arithmetic(np) | {name: function.meaning for name, function in FUNCTIONS.items()}


@cache
def in_jax() -> Reading:
    """It lacks the maths functions for which JAX has no namesake of NumPy's or SciPy's."""
    jnp, special = map(import_module, ("jax.numpy", "jax.scipy.special"))
    reading = _arithmetic(jnp) | {"softplus": lambda x: jnp.logaddexp(x, 0)}
    reading["round_away"] = partial(FUNCTIONS["round_away"].meaning, xp=jnp)
    for name, function in FUNCTIONS.items():
        known_as = "digamma" if name == "digamma" else getattr(function.meaning, "__name__", "")
        if namesake := getattr(special, known_as, None) or getattr(jnp, known_as, None):
            reading[name] = namesake
    return reading

"""The formula of a `PairMap` of formats 1 to 4, which is tuples of names and not a subgraph."""

from collections.abc import Callable, Sequence
from typing import Any

from pytensor_fastpath.compiler.ir import operations as o

_RENAMED = {"number": "cast", "single": "to_single", "switch": "select"}


def values_of(
    steps: Sequence[Any], make: Callable[..., Any], leaf: Callable[..., Any]
) -> list[Any]:
    """The value of each step. `make` builds one from an operation, and `leaf` from an input."""
    values: list[Any] = []
    for name, numbers, payload in steps:
        args = [values[n] for n in numbers]
        if name == "leaf":
            value = leaf(*payload)
        elif name == "constant":
            value = make(o.Literal(payload))
        elif name == "index":
            value = make(o.Ramp(0, tuple(int(axis == payload) for axis in "ijk")))
        elif name.startswith("feature_"):
            value = make(o.Reduce("add" if name == "feature_sum" else "maximum", (2,)), *args)
        elif name == "fmod":
            size = make(o.Map("remainder"), *(make(o.Map("abs"), x) for x in args))
            value = make(o.Map("mul"), make(o.Map("sign"), args[0]), size)
        else:
            value = make(o.Map(_RENAMED.get(name, name)), *args)
        values.append(value)
    return values

"""Names PyTensor's scalar Ops as `ir/elementwise.py` does."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import math as special

from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.elementwise import applied
from pytensor_fastpath.compiler.ir.expressions import variable
from pytensor_fastpath.compiler.ir.guards import Unsupported, require_supported
from pytensor_fastpath.compiler.ir.integers import static_int
from pytensor_fastpath.compiler.ir.tensors import Value

T = TypeVar("T")

# By the name of PyTensor's class, where that in lower case is not the IR's.
_RENAMED = {
    **{f"Arc{name}": f"a{name.lower()}" for name in ("Sin", "Cos", "Tan", "Tan2")},
    **{f"Arc{name}": f"a{name.lower()}" for name in ("Sinh", "Cosh", "Tanh")},
    **{"GammaLn": "lgamma", "Gamma": "tgamma", "Psi": "digamma", "NdtriExp": "ndtri_exp"},
    **{"TrueDiv": "div", "IntDiv": "floor_divide", "Mod": "remainder"},
    **{"RoundHalfToEven": "rint", "RoundHalfAwayFromZero": "round_away"},
    **dict.fromkeys(("Identity", "Second", "Real", "Conj"), "cast"),
    **{"Switch": "select", "Invert": "not"},
}


def name_of(op: Any) -> str:
    """A subclass from elsewhere may mean something else."""
    name = type(op).__name__
    require_supported(
        type(op).__module__ in (ps.Add.__module__, special.__name__), f"it holds {name}"
    )
    return _RENAMED.get(name, name.lower())


def evaluated(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    args: Sequence[T],
    apply: Callable[[Any, Sequence[T], Sequence[str]], Sequence[T]],
    constant: Callable[[Any, str], T],
) -> list[T]:
    """The outputs of a graph of scalar Ops."""
    values = dict(zip(inputs, args, strict=True))

    def value_of(x: Variable) -> T:
        return values[x] if x in values else constant(x.data, x.dtype)

    for node in toposort(outputs, blockers=inputs):
        results = apply(node.op, list(map(value_of, node.inputs)), [x.dtype for x in node.outputs])
        values.update(zip(node.outputs, results, strict=True))
    return list(map(value_of, outputs))


@cache
def _check(name: str, operands: tuple[str, ...], dtype: str) -> None:
    applied(name, [variable("x", own) for own in operands], dtype)


def _is_positive(x: Value) -> bool:
    if x.data is not None:
        return bool((x.data > 0).all())
    with suppress(Unsupported):
        return x.size == 1 and static_int(x) > 0
    return False


def apply_scalar(op: Any, args: Sequence[Value], dtypes: Sequence[str]) -> list[Value]:
    if isinstance(op, ps.Composite):
        return evaluated(op.fgraph.inputs, op.fgraph.outputs, args, apply_scalar, v.constant)
    require_supported(len(dtypes) == 1, "it holds an iteration")
    name, [dtype] = name_of(op), dtypes
    if name == "cast":
        return [v.cast(args[-1], dtype)]
    if name == "pow":
        args = [args[0], v.literal(args[1])]
    if name in ("floor_divide", "remainder") and dtype[0] != "f":  # stock raises for a zero
        require_supported(_is_positive(args[1]), "it divides whole numbers")
    _check(name, tuple(x.dtype for x in args), dtype)
    return [v.elementwise(name, *args, dtype=dtype)]

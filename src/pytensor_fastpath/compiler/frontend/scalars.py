"""Names PyTensor's scalar Ops as `ir/elementwise.py` does."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, TypeVar

import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import math as special
from pytensor.scalar.loop import ScalarLoop

from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.elementwise import applied
from pytensor_fastpath.compiler.ir.expressions import Expr, cast, constant, variable
from pytensor_fastpath.compiler.ir.guards import Unsupported, require_supported
from pytensor_fastpath.compiler.ir.integers import static_int
from pytensor_fastpath.compiler.ir.iterations import Iteration
from pytensor_fastpath.compiler.ir.maths.table import FUNCTIONS
from pytensor_fastpath.compiler.ir.tensors import Value

T = TypeVar("T")

# The IR's name for each PyTensor class, where it is not just the class's name in lower case.
_RENAMED = {
    **{f"Arc{name}": f"a{name.lower()}" for name in ("Sin", "Cos", "Tan", "Tan2")},
    **{f"Arc{name}": f"a{name.lower()}" for name in ("Sinh", "Cosh", "Tanh")},
    **{"GammaLn": "lgamma", "Gamma": "tgamma", "Psi": "digamma", "NdtriExp": "ndtri_exp"},
    **{"TrueDiv": "div", "IntDiv": "floor_divide", "Mod": "remainder"},
    **{"RoundHalfToEven": "rint", "RoundHalfAwayFromZero": "round_away"},
    **dict.fromkeys(("Identity", "Second", "Real", "Conj"), "cast"),
    **{"Switch": "select", "Invert": "not"},
}
_LOOPS = (ScalarLoop, special.Grad2F1Loop)


def name_of(op: Any) -> str:
    """The IR's name for a stock scalar Op. Another package's subclass may mean something else."""
    name = type(op).__name__
    require_supported(
        type(op).__module__ in (ps.Add.__module__, special.__name__), f"it holds {name}"
    )
    return _RENAMED.get(name, name.lower())


@cache
def scalar_op_named(name: str) -> Any:
    ops = (x for module in (ps.basic, special) for x in vars(module).values())
    return next(x for x in ops if isinstance(x, ps.ScalarOp) and name_of(x) == name)


def is_maths_function(op: Any) -> bool:
    name = type(op).__name__
    return _RENAMED.get(name, name.lower()) in FUNCTIONS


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
def require_function(name: str, operands: tuple[str, ...], dtype: str) -> None:
    """Raises `Unsupported` unless the IR has this function for these dtypes."""
    applied(name, [variable("x", operand) for operand in operands], dtype)


def _is_positive(x: Value) -> bool:
    if x.data is not None:
        return bool((x.data > 0).all())
    with suppress(Unsupported):
        return x.size == 1 and static_int(x) > 0
    return False


def apply_scalar(op: Any, args: Sequence[Value], dtypes: Sequence[str]) -> list[Value]:
    if isinstance(op, ps.Composite):
        return evaluated(op.fgraph.inputs, op.fgraph.outputs, args, apply_scalar, v.constant)
    if type(op) in _LOOPS:
        return _iterated(op, *args)
    name, dtype = name_of(op), dtypes[0]
    if name == "cast":
        return [v.cast(args[-1], dtype)]
    if name == "pow":
        args = [args[0], v.literal(args[1])]
    if name in ("floor_divide", "remainder") and dtype[0] != "f":  # stock raises for a zero
        require_supported(_is_positive(args[1]), "it divides whole numbers")
    require_function(name, tuple(x.dtype for x in args), dtype)
    return [v.elementwise(name, *args, dtype=dtype)]


def _in_step(op: Any, args: Sequence[Expr], dtypes: Sequence[str]) -> list[Expr]:
    if isinstance(op, ps.Composite):
        return evaluated(op.fgraph.inputs, op.fgraph.outputs, args, _in_step, constant)
    name, dtype = name_of(op), dtypes[0]
    for used in (dtype, *(x.dtype for x in args)):
        require_supported(used in v.DTYPES, f"it computes in {used}")
    if name in ("floor_divide", "remainder") and dtype[0] != "f":
        require_supported((args[1].value or 0) > 0, "it divides whole numbers")
    if name == "pow" and dtype[0] == "i" and args[1].value in (2, 3, 4):
        # In int64, as on Numba. The cube of the int16 that counts betainc's terms overflows at 32.
        return [applied("mul", [args[0]] * args[1].value, "int64")]
    return [applied(name, args, dtype)]


@lru_cache(64)
def _iteration(op: Any, counter: str) -> Iteration:
    """The loop's state is: whether to go on, the steps taken, whether `until` held, the Op's."""
    inputs = [variable("x", x.dtype) for x in op.fgraph.inputs]
    updates = evaluated(op.fgraph.inputs, op.fgraph.outputs, inputs, _in_step, constant)
    until = updates.pop() if op.is_while else constant(False, "bool")
    updates = [cast(y, x.dtype) for x, y in zip(inputs, updates, strict=False)]
    goes_on, steps, held, most = (variable("x", d) for d in ("bool", counter, "bool", counter))
    counting = (steps + 1 < most) & ~until, steps + 1, until
    return Iteration([goes_on, steps, held, *inputs, most], [*counting, *updates])


def _iterated(op: Any, count: Value, *args: Value) -> list[Value]:
    """With no steps, stock's C says that `until` held. For a negative count, its Numba raises."""
    is_on_c, zero = v.by_backend(True, False), v.constant(0, count.dtype)
    if not op.is_while:
        holds = v.elementwise("or", v.compare("ge", count, zero), is_on_c)
        count = v.require(count, holds, ValueError, "ScalarLoop has no termination condition")
    args = tuple(v.cast(x, formal.dtype) for x, formal in zip(args, op.fgraph.inputs, strict=True))
    operands = v.compare("gt", count, zero), zero, is_on_c, *args, count
    _, _, until_held, *finals = _iteration(op, count.dtype).results
    if op.is_while:
        finals.append(until_held)
    return [v.elementwise(final, *operands, dtype=final.dtype) for final in finals]

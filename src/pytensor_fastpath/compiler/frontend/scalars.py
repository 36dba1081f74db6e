"""Names PyTensor's scalar Ops as `ir/elementwise.py` does."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from math import inf, isclose
from typing import Any, TypeVar

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import math as special
from pytensor.scalar.loop import ScalarLoop

from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.elementwise import applied
from pytensor_fastpath.compiler.ir.expressions import Expr, cast, constant, variable
from pytensor_fastpath.compiler.ir.guards import require_supported
from pytensor_fastpath.compiler.ir.integers import is_from_shapes, static_int
from pytensor_fastpath.compiler.ir.iterations import Iteration
from pytensor_fastpath.compiler.ir.maths import hypergeometric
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
# `name_of` refuses these, as loops over pairs must find the Op of a name in PyTensor.
_OF_PYMC = {("pymc.distributions.dist_math", name): name.lower() for name in ("I0e", "I1e")}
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
    return is_from_shapes(x) and static_int(x) > 0


def _divided(name: str, a: Value, b: Value) -> Value:
    """Integers by any divisor. For a zero, stock's C raises and its Numba gives 0."""
    is_zero = v.compare("eq", b, 0)
    # The CPU traps on a division by 0, and on that of the least integer by -1.
    traps = is_zero if b.dtype[0] == "u" else v.elementwise("or", is_zero, v.compare("eq", b, -1))
    result = v.elementwise(name, a, v.select(traps, 1, b))
    if name == "floor_divide":
        result = v.select(traps, v.mul(a, b), result)
    if v.is_empty(result):
        return result
    holds = v.by_backend(v.all_true(v.compare("neq", b, 0)), True)
    return v.require(result, holds, ZeroDivisionError, "integer division or modulo by zero")


def apply_scalar(op: Any, args: Sequence[Value], dtypes: Sequence[str]) -> list[Value]:
    if isinstance(op, ps.Composite):
        return evaluated(op.fgraph.inputs, op.fgraph.outputs, args, apply_scalar, v.constant)
    if type(op) is special.Grad2F1Loop and (parameters := _differentiated(op)):
        return _hyp2f1_derivatives(op, parameters, *args)
    if type(op) in _LOOPS:
        return _iterated(op, *args)
    name, dtype = _OF_PYMC.get((type(op).__module__, type(op).__name__)) or name_of(op), dtypes[0]
    if name == "polygamma":
        return [v.cast(_polygamma(args[0], v.cast(args[1], "float64")), dtype)]
    if name == "cast":
        return [v.cast(args[-1], dtype)]
    if name == "pow":
        args = [args[0], v.literal(args[1])]
    require_function(name, tuple(x.dtype for x in args), dtype)
    if name in ("floor_divide", "remainder") and dtype[0] != "f" and not _is_positive(args[1]):
        return [_divided(name, *(v.cast(x, dtype) for x in args))]
    return [v.elementwise(name, *args, dtype=dtype)]


def _polygamma(order: Value, x: Value) -> Value:
    n = v.literal(v.cast(order, "float64"))
    s = v.add(n, v.literal(v.constant(1.0)))
    factor = v.mul(v.elementwise("pow", -1, s), v.elementwise("tgamma", s))
    derivative = v.mul(factor, v.elementwise("zeta", s, x))
    return v.select(v.compare("eq", n, 0), v.elementwise("digamma", x), derivative)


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


@lru_cache(64)
def _differentiated(op: Any) -> str:
    """The parameters among "abc" by which a loop differentiates hyp2f1, as its first step shows.

    The result is empty if the loop is not laid out as expected.
    """
    inputs, outputs = op.fgraph.inputs, op.fgraph.outputs
    count, extra = divmod(len(inputs) - 9, 3)
    if extra or len(outputs) != 3 * count + 5:
        return ""
    a, b, c = 2, 3, 5
    start = [0] * count + [-inf] * count + [1] * count + [0, 1, 1, 0, a, b, c, 0, 1]
    args = [np.asarray(number, x.dtype) for x, number in zip(inputs, start, strict=True)]
    terms = evaluated(inputs, outputs[:count], args, _in_python, np.asarray)
    slopes = {"a": b / c, "b": a / c, "c": -a * b / c**2}
    names = [name for x in terms for name in slopes if isclose(x, slopes[name], rel_tol=1e-5)]
    return "".join(names) if len(names) == count else ""


def _in_python(op: Any, args: Sequence[Any], dtypes: Sequence[str]) -> list[Any]:
    if isinstance(op, ps.Composite):
        return evaluated(op.fgraph.inputs, op.fgraph.outputs, args, _in_python, np.asarray)
    return [op.impl(*args)]


def _hyp2f1_derivatives(op: Any, parameters: str, most: Value, *args: Value) -> list[Value]:
    """Stock carries each term as a logarithm and a sign, which takes up to ten functions a step."""
    n, numbers = len(parameters), [v.cast(x, "float64") for x in (*args, most)]
    totals, logs, signs = numbers[:n], numbers[n : 2 * n], numbers[2 * n : 3 * n]
    log_term, term_sign, power_sign, k, a, b, c, log_z, z_sign, limit = numbers[3 * n :]

    def signed(logarithm: Value, *factors: Value) -> Value:
        return v.mul(v.elementwise("exp", logarithm), *factors)

    terms = zip([*logs, log_term], [*signs, term_sign], strict=True)
    firsts = [*totals, *(signed(*term, power_sign, z_sign) for term in terms), k]
    operands = v.compare("gt", limit, 0), *firsts, a, b, c, signed(log_z, z_sign), limit
    # A gradient reads no other output of stock's loop, so that loop is not compiled.
    outputs = _iterated(op, most, *args)
    for place, final in enumerate(hypergeometric.derivatives(parameters).results[1 : n + 1]):
        total = v.elementwise(final, *operands, dtype="float64")
        outputs[place] = v.cast(total, outputs[place].dtype)
    return outputs

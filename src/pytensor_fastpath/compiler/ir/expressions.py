"""Typed expressions, of scalars or of vector lanes. Equal expressions are the same object.

No operation is reordered or fused unless it is written so. A formula thus gives the same bits
wherever it stands, and a maximum can be found again by equality.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import reduce
from itertools import count
from typing import Any, ClassVar, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import numpy as np

INDEX = "int64"


class Op(StrEnum):
    CONSTANT = auto()
    VARIABLE = auto()
    LOAD = auto()  # the payload is a buffer, and how many neighbouring entries are read
    ADDRESS = auto()  # of an entry of a buffer, as a number
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()  # of integers, towards zero
    REMAINDER = auto()  # of that division
    NEG = auto()
    ABS = auto()
    SQRT = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()
    COPYSIGN = auto()
    MULADD = auto()  # a * b + c, fused where the CPU can
    FMA = auto()  # a * b + c, always with one rounding
    MAXIMUM = auto()  # NaN wins
    MINIMUM = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NEQ = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    CAST = auto()  # to the payload
    BITCAST = auto()
    SELECT = auto()
    BRANCH = auto()  # a select on a scalar, which computes only the side that it takes
    PACK = auto()  # scalars as lanes
    SHUFFLE = auto()  # the lanes that the payload numbers, of one or two vectors
    ANY = auto()  # of the lanes
    REDUCE = auto()  # over the index in the payload. The tiled schedule turns it into a loop.
    CALL = auto()  # of a function of `maths.table`
    FOREIGN = auto()  # a call of the library routine that the payload names
    ITERATE = auto()  # a result of the loop in the payload, which `iterations.py` describes


COMPARISONS = (Op.LT, Op.LE, Op.EQ, Op.NEQ)


@dataclass(eq=False)
class Buffer:
    """Flat memory. Its size is a number, an expression, or None if nothing depends on it."""

    name: str
    dtype: str
    size: Any = None
    number: int = field(default_factory=count().__next__)  # orders buffers reproducibly


@dataclass(eq=False)
class Name:
    text: str


class Axis(NamedTuple):
    """A loop index. Axes of one length share it, so that their loops share expressions."""

    length: Any  # a number or an expression
    number: int = 0  # tells the equally long axes of one nest apart


Operand = Any  # an expression, or a plain number that takes the dtype of its partner


def _binary(op: Op, is_reflected: bool = False) -> Callable[["Expr", Operand], "Expr"]:
    return lambda a, b: apply(op, b, a) if is_reflected else apply(op, a, b)


class Expr:
    __slots__ = ("__weakref__", "args", "dtype", "lanes", "op", "payload", "sources")
    _known: ClassVar[WeakValueDictionary[Any, "Expr"]] = WeakValueDictionary()
    __array_ufunc__ = None

    op: Op
    args: tuple["Expr", ...]
    payload: Any
    dtype: str
    lanes: int
    sources: frozenset[Any]  # the buffers, and the variables' payloads, that it reads

    def __new__(
        cls, op: Op, args: tuple["Expr", ...], dtype: str, lanes: int = 1, payload: Any = None
    ) -> "Expr":
        key = (op, args, dtype, lanes, repr(payload) if op is Op.CONSTANT else payload)
        if (x := cls._known.get(key)) is None:
            x = cls._known[key] = super().__new__(cls)
            x.op, x.args, x.dtype, x.lanes, x.payload = op, args, dtype, lanes, payload
            if op is Op.VARIABLE or op is Op.LOAD or op is Op.ADDRESS:
                x.sources = frozenset([payload if op is Op.VARIABLE else payload[0]])
            else:
                x.sources = frozenset()
            for arg in args:  # long formulas share their sets where they can
                if not arg.sources <= x.sources:
                    x.sources = arg.sources if x.sources <= arg.sources else x.sources | arg.sources
            if op is Op.REDUCE:
                x.sources -= payload.axis.sources
        return x

    @property
    def value(self) -> Any:
        """The number, if this is a constant."""
        return self.payload if self.op is Op.CONSTANT else None

    @property
    def is_float(self) -> bool:
        return self.dtype[0] == "f"

    def varies_with(self, variable: "Expr") -> bool:
        return variable.payload in self.sources

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression has no truth value until its kernel runs")

    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD, True)
    __sub__, __rsub__ = _binary(Op.SUB), _binary(Op.SUB, True)
    __mul__, __rmul__ = _binary(Op.MUL), _binary(Op.MUL, True)
    __truediv__, __rtruediv__ = _binary(Op.DIV), _binary(Op.DIV, True)
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__  # for indices, never negative
    __mod__ = _binary(Op.REMAINDER)
    __lt__, __gt__ = _binary(Op.LT), _binary(Op.LT, True)
    __le__, __ge__ = _binary(Op.LE), _binary(Op.LE, True)
    __and__, __or__, __xor__ = _binary(Op.AND), _binary(Op.OR), _binary(Op.XOR)
    __lshift__, __rshift__ = _binary(Op.SHIFT_LEFT), _binary(Op.SHIFT_RIGHT)

    def __neg__(self) -> "Expr":
        return apply(Op.NEG, self)

    def __abs__(self) -> "Expr":
        return apply(Op.ABS, self)

    def __invert__(self) -> "Expr":
        return apply(Op.NOT, self)


def constant(value: Any, dtype: str = INDEX) -> Expr:
    if dtype == "float64":
        value = float(value)
    elif dtype != INDEX or type(value) is not int or abs(value) >= 2**63:
        with np.errstate(all="ignore"):
            whole = value % 2**64 if type(value) is int and dtype[0] in "iu" else value
            value = np.array(whole).astype(dtype).item()
    return Expr(Op.CONSTANT, (), dtype, 1, value)


TRUE, FALSE = constant(True, "bool"), constant(False, "bool")


def as_expr(x: Operand, dtype: str = INDEX) -> Expr:
    return x if isinstance(x, Expr) else constant(x, dtype)


def variable(name: str, dtype: str = INDEX, lanes: int = 1) -> Expr:
    return Expr(Op.VARIABLE, (), dtype, lanes, Name(name))


def axis(length: Operand, number: int = 0) -> Expr:
    return Expr(Op.VARIABLE, (), INDEX, 1, Axis(length, number))


def load(buffer: Buffer, offset: Operand = 0, lanes: int = 1) -> Expr:
    return Expr(Op.LOAD, (as_expr(offset),), buffer.dtype, lanes, (buffer, lanes))


def address(buffer: Buffer, offset: Operand = 0) -> Expr:
    return Expr(Op.ADDRESS, (as_expr(offset),), INDEX, 1, (buffer, 1))


def _alike(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtypes = {x.dtype for x in operands if isinstance(x, Expr)} or {INDEX}
    if len(dtypes) > 1:
        raise TypeError(f"operands of one dtype are needed, not of {sorted(dtypes)}")
    [dtype] = dtypes
    return tuple(as_expr(x, dtype) for x in operands)


def widest(args: Iterable[Expr]) -> int:
    """A scalar beside a vector stands in every lane."""
    return max(x.lanes for x in args)


_FOLDS: dict[Op, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS, Op.XOR)},
    **{Op.LT: operator.lt, Op.LE: operator.le, Op.EQ: operator.eq, Op.NEQ: operator.ne},
    **{Op.AND: operator.and_, Op.OR: operator.or_, Op.MAXIMUM: max, Op.MINIMUM: min},
}
_COMMUTATIVE = (Op.ADD, Op.MUL, Op.AND, Op.OR)


def apply(op: Op, *operands: Operand) -> Expr:
    """An operation on operands of one dtype, after such simplifications as change no bit."""
    args = _alike(operands)
    if op in _COMMUTATIVE and args[0].op is Op.CONSTANT:
        args = args[::-1]
    dtype = "bool" if op in COMPARISONS else args[0].dtype
    if op in _FOLDS and all(x.op is Op.CONSTANT and x.value == x.value for x in args):
        return constant(_FOLDS[op](*(x.value for x in args)), dtype)
    simplify = {"f": _float_identity, "b": _logical_identity}.get(args[0].dtype[0], _whole_identity)
    simpler = simplify(op, args[0], args[-1])
    return Expr(op, args, dtype, widest(args)) if simpler is None else simpler


def _float_identity(op: Op, a: Expr, b: Expr) -> Expr | None:
    """Moves signs outwards, so that f(x) and f(-x) share their subexpressions."""
    if op in (Op.MUL, Op.DIV):
        if b.value in (1, -1):
            return a if b.value == 1 else -a
        if a.op is Op.NEG or a.value == -1:
            return -apply(op, -a, b)
        if b.op is Op.NEG:
            return -apply(op, a, -b)
    if op in (Op.NEG, Op.ABS) and a.op is Op.NEG:
        return a.args[0] if op is Op.NEG else abs(a.args[0])
    return None


def _logical_identity(op: Op, a: Expr, b: Expr) -> Expr | None:
    if op is Op.NOT and a.op in (Op.CONSTANT, Op.NOT):
        return a.args[0] if a.args else constant(not a.value, "bool")
    if op in (Op.AND, Op.OR) and (b.op is Op.CONSTANT or a is b):
        return b if b.value == (op is Op.OR) else a
    return None


def _whole_identity(op: Op, a: Expr, b: Expr) -> Expr | None:
    """Constants move outwards, so that an index has one spelling."""
    if op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT) and b.value == 0:
        return a
    if op in (Op.DIV, Op.REMAINDER) and b.value is not None and b.value > 0:
        if a.value is not None and a.value >= 0:
            return constant(a.value // b.value if op is Op.DIV else a.value % b.value, a.dtype)
        return (a if op is Op.DIV else constant(0, a.dtype)) if b.value == 1 else None
    if op is Op.SUB and b.value is not None:
        return a + -b
    if op is Op.MUL and b.value in (0, 1):
        return a if b.value else b
    if op in (Op.ADD, Op.MUL) and b.value is not None:
        if b.value == 0:
            return a
        if a.op is op and a.args[1].value is not None:
            return apply(op, a.args[0], apply(op, a.args[1], b))
        return a.args[0] * b + a.args[1] * b if op is Op.MUL and _is_shifted(a) else None
    if op is Op.ADD and _is_shifted(a):
        return (a.args[0] + b) + a.args[1]
    return (a + b.args[0]) + b.args[1] if op is Op.ADD and _is_shifted(b) else None


def _is_shifted(x: Expr) -> bool:
    return x.op is Op.ADD and x.args[1].op is Op.CONSTANT


def equal(a: Operand, b: Operand) -> Expr:
    return apply(Op.EQ, a, b)


def differs(a: Operand, b: Operand) -> Expr:
    return apply(Op.NEQ, a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return apply(Op.MAXIMUM, a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return apply(Op.MINIMUM, a, b)


def muladd(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply(Op.MULADD, a, b, c)


def cast(x: Expr, dtype: str) -> Expr:
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        is_flag = x.op is Op.CAST and x.args[0].dtype == "bool"
        return x.args[0] if is_flag else differs(x, 0)
    if x.op is Op.CONSTANT:
        return constant(x.value, dtype)
    if x.op is Op.CAST and {x.dtype, dtype} == {INDEX, "uint64"} and x.args[0].dtype == dtype:
        return x.args[0]
    if x.op is Op.CAST and x.dtype == INDEX and x.args[0].dtype in ("int32", "uint16", "uint8"):
        return cast(x.args[0], dtype)  # AVX2 converts int32 to floats, but not int64
    return Expr(Op.CAST, (x,), dtype, x.lanes, dtype)


def bitcast(x: Expr, dtype: str) -> Expr:
    return Expr(Op.BITCAST, (x,), dtype, x.lanes, dtype)


def select(condition: Expr, a: Operand, b: Operand, op: Op = Op.SELECT) -> Expr:
    a, b = _alike((a, b))
    if condition.op is Op.CONSTANT or a is b:
        return a if condition.value else b
    return Expr(op, (condition, a, b), a.dtype, widest((condition, a, b)))


def any_lane(mask: Expr) -> Expr:
    return mask if mask.lanes == 1 else Expr(Op.ANY, (mask,), "bool")


def branch(mask: Expr, if_any: Operand, if_none: Operand) -> Expr:
    return select(any_lane(mask), if_any, if_none, Op.BRANCH)


def identity(op: Op, dtype: str) -> Expr:
    """What a reduction starts from."""
    if op in (Op.MAXIMUM, Op.MINIMUM):
        lowest, highest = (
            (-np.inf, np.inf) if dtype[0] == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        return constant(highest if op is Op.MINIMUM else lowest, dtype)
    return constant({Op.MUL: 1, Op.AND: -1}.get(op, 0), dtype)


def combined(op: Op, values: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: apply(op, a, b), values)


def accumulated(op: Op, total: Expr, term: Expr) -> Expr:
    """Combines a term into a total. Only here is a multiply-add fused implicitly, as in BLAS."""
    if op is Op.ADD and term.is_float and term.op is Op.MUL:
        return muladd(term.args[0], term.args[1], total)
    return apply(op, total, term)

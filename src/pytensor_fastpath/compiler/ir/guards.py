"""Lengths as a translation sees them: it works on one call, and notes what it has relied on.

A `Traced` int behaves as its value in that call. Each comparison leaves a guard, and the kernel
serves every later call that passes all its guards.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple, NoReturn

from pytensor_fastpath.compiler.ir.expressions import TRUE, Expr, constant, equal, variable
from pytensor_fastpath.compiler.ir.lengths import LONG, Length

# A short length gets a kernel for each of its first few values, and then one for all the others.
_MOST_VALUES = 3


class Unsupported(Exception):
    """The compiler leaves the node to PyTensor."""


class ShapeMismatch(Unsupported):
    """PyTensor will raise for these shapes, in its own words."""

    def __init__(self) -> None:
        super().__init__("its shapes do not fit")


def require_supported(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


class LengthRange(NamedTuple):
    least: int
    end: float
    typical: int


# One kernel serves each range of lengths. In the second, arrays fit the stack and maths functions
# are not worth inlining. Only the last needs code for threads.
_RANGES = (
    LengthRange(2, LONG, 8),
    LengthRange(LONG, 2**9, 2**7),
    LengthRange(2**9, 2**14, 2**11),
    LengthRange(2**14, inf, 2**15),
)


class Guards:
    def __init__(
        self, values_seen: defaultdict[Expr, set[int]] | None = None, is_special: bool = False
    ) -> None:
        """`values_seen` holds the lengths of the calls that a graph's kernels were compiled for.

        With `is_special`, the kernel is specialised on this call. Else it covers all those lengths.
        """
        self.conditions: dict[Expr, None] = {}
        self._values_seen = defaultdict(set) if values_seen is None else values_seen
        self.is_special = is_special

    def add(self, condition: Expr, holds: bool = True) -> bool:
        if (true := condition if holds else ~condition) is not TRUE:
            self.conditions[true] = None
        return holds

    def _seen(self, n: "Traced") -> set[int]:
        (seen := self._values_seen[n.expr]).add(n.hint)
        return seen

    def is_worth_fixing(self, n: "Traced") -> bool:
        if n.hint >= LONG or not self.is_special:
            return n.hint < 2
        return n.hint < 2 or sum(2 <= x < LONG for x in self._seen(n)) <= _MOST_VALUES

    def range_of(self, n: Length) -> LengthRange:
        """The range of values that the kernel will accept for this length. No guard is added."""
        seen = self._seen(n) if isinstance(n, Traced) else {n}
        values = [hint(n)] if self.is_special else [x for x in seen if x >= 2] or [2]
        first, last = (next(r for r in _RANGES if x < r.end) for x in (min(values), max(values)))
        return last._replace(least=first.least)


def _expr(n: Length) -> Expr:
    return n.expr if isinstance(n, Traced) else constant(int(n))


def hint(n: Length) -> int:
    """The length in this call. No guard is added, so only speed may depend on the answer."""
    return n.hint if isinstance(n, Traced) else int(n)


def _least(n: Length) -> float:
    return n.least if isinstance(n, Traced) else n


def _traced(function: Callable[..., Any], a: Length, b: Length, least: float = -inf) -> Length:
    if a is UNKNOWN or b is UNKNOWN:
        return UNKNOWN
    expr, guards = function(_expr(a), _expr(b)), (a if isinstance(a, Traced) else b).guards
    value = function(hint(a), hint(b))
    return Traced(expr, value, guards, least) if expr.value is None else value


def _comparison(function: Callable[..., Any]) -> Callable[["Traced", Any], bool]:
    def compare(a: "Traced", b: Any) -> bool:
        if not isinstance(b, Traced) and not hasattr(b, "__index__"):
            return NotImplemented
        holds = function(a.hint, hint(b))
        is_certain = a.expr is b.expr if isinstance(b, Traced) else a.least > b
        if is_certain or a is UNKNOWN or b is UNKNOWN:
            return holds
        return a.guards.add(
            (equal if function is operator.eq else function)(a.expr, _expr(b)), holds
        )

    return compare


class Traced:
    __slots__ = ("expr", "guards", "hint", "least")

    def __init__(self, expr: Expr, hint: int, guards: Guards, least: float = -inf) -> None:
        self.expr, self.hint, self.guards, self.least = expr, hint, guards, least

    __eq__ = _comparison(operator.eq)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __hash__(self) -> int:
        return hash(self.hint)

    def __bool__(self) -> bool:
        return self != 0

    def __add__(self, other: Length) -> Length:
        return _traced(operator.add, self, other, self.least + _least(other))

    def __mul__(self, other: Length) -> Length:
        bounds = self.least, _least(other)
        return _traced(
            operator.mul, self, other, bounds[0] * bounds[1] if min(bounds) >= 0 else -inf
        )

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Length) -> Length:
        return _traced(operator.sub, self, other) if isinstance(other, Traced) else self + -other

    def __rsub__(self, other: Length) -> Length:
        return _traced(operator.sub, other, self)

    def __neg__(self) -> Length:
        return self * -1

    def __abs__(self) -> Length:
        return -self if self < 0 else self

    def __floordiv__(self, other: Length) -> Length:
        return _floor_quotient(self, other)

    def __rfloordiv__(self, other: Length) -> Length:
        return _floor_quotient(other, self)

    def __mod__(self, other: Length) -> Length:
        return self - self // other * other

    def __rmod__(self, other: Length) -> Length:
        return other - other // self * self

    def __index__(self) -> NoReturn:
        raise Unsupported("it needs a length that is known when the graph is compiled")


def _floor_quotient(a: Length, b: Length) -> Length:
    """Python's `a // b`, from the IR's division, which rounds towards zero."""
    require_at_most(1, abs(b))
    if b < 0:
        return -a // -b
    return -((b - 1 - a) // b) if a < 0 else _traced(operator.floordiv, a, b, 0)


# Stands for any length while a rule asks whether a node can be translated. It counts as large.
UNKNOWN: Any = Traced(variable("unknown"), 2**20, Guards())


def fixed(n: Length) -> Length:
    """The length as an int, with a guard that every later call has the same."""
    if not isinstance(n, Traced) or n is UNKNOWN:
        return n
    n.guards.add(equal(n.expr, n.hint))
    return n.hint


def as_length(n: Length) -> Length:
    """Short axes are unrolled, so their lengths become numbers."""
    return fixed(n) if isinstance(n, Traced) and n.guards.is_worth_fixing(n) else n


def same(a: Length, b: Length) -> Length:
    """Requires two lengths to be equal, and returns one of them: an int if either is one."""
    if a is UNKNOWN or b is UNKNOWN:
        return b if a is UNKNOWN else a
    if a != b:
        raise ShapeMismatch
    return b if isinstance(a, Traced) else a


def same_shape(a: Any, b: Any) -> tuple[Length, ...]:
    """Requires two shapes to be equal, and returns that shape. None in `b` matches any length."""
    if len(a) != len(b):
        raise ShapeMismatch
    return tuple(m if n is None else same(m, n) for m, n in zip(a, b, strict=True))


def require_at_most(a: Length, b: Length) -> None:
    if a is not UNKNOWN and b is not UNKNOWN and a > b:
        raise ShapeMismatch

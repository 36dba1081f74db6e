"""Formulas over pairs, as values of the tensor IR with three axes: row i, column j and feature k.

The rules rearrange a formula before any length is known, and compare its parts by identity.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir.guards import UNKNOWN

# The operations that the rules look for. A formula may hold any other scalar function too.
ADD, SUB, MUL, DIV, NEG, ABS = map(o.Map, ("add", "sub", "mul", "div", "neg", "abs"))
SQR, SQRT, POW, LOG, SWITCH = map(o.Map, ("sqr", "sqrt", "pow", "log", "select"))
NUMBER, SINGLE = o.Map("cast"), o.Map("to_single")  # only conditions are cast, to 0 and 1
LT, LE, EQ, NEQ, AND, OR, XOR, NOT = CONDITIONS = tuple(
    map(o.Map, ("lt", "le", "eq", "neq", "and", "or", "xor", "not"))
)
FEATURE_SUM, FEATURE_MAX = OVER_FEATURES = o.Reduce("add", (2,)), o.Reduce("maximum", (2,))

PAIR = frozenset("ij")
# Two more axis letters: a vector with an entry for each pair in the rows' runs, and the run table.
PACKED, RUNS = "p", "r"


class Leaf(NamedTuple):
    source: Any  # a variable; inside an Op, the number of an input
    axes: str  # one letter for each of its axes
    has_zeros: bool = False  # a constant mask, whose zeros are structural


class PairValue(o.Value):
    """A term of a formula. Equal terms are one object. float64 stands for the loop's dtype."""

    args: tuple["PairValue", ...]
    axes: frozenset[str]  # the axes that the term varies along
    all_axes: frozenset[str]  # the axes of its leaves, even if they are summed over
    depth: int
    _known: ClassVar[WeakValueDictionary[Any, "PairValue"]] = WeakValueDictionary()

    def __new__(cls, op: o.Operation, *args: "PairValue") -> "PairValue":
        if (x := cls._known.get((op, args))) is None:
            x = cls._known[op, args] = super().__new__(cls)
            read = op.source.axes.replace(PACKED, "ij") if isinstance(op, o.Placeholder) else ""
            counted = "ijk"[op.steps.index(1)] if isinstance(op, o.Ramp) else ""
            axes = frozenset(read + counted).union(*(arg.axes for arg in args))
            x.axes = axes - {"k"} if isinstance(op, o.Reduce) else axes
            x.all_axes = frozenset(read).union(*(arg.all_axes for arg in args))
            x.depth = 1 + max((arg.depth for arg in args), default=0)
            dtype = "bool" if op in CONDITIONS else "int64" if counted else "float64"
            o.Value.__init__(x, op, args, [UNKNOWN if a in x.axes else 1 for a in "ijk"], dtype)
        return x

    def __init__(self, op: o.Operation, *args: "PairValue") -> None:
        """Does nothing, as `__new__` initialises each distinct term once."""

    @property
    def value(self) -> float | None:
        return float(self.op.text) if isinstance(self.op, o.Literal) else None

    @property
    def leaf(self) -> Any:
        """The `Leaf` that the term reads, or None."""
        return self.op.source if isinstance(self.op, o.Placeholder) else None

    def rebuilt(self, args: Iterable["PairValue"]) -> "PairValue":
        return PairValue(self.op, *args)


def constant(value: Any) -> PairValue:
    return PairValue(o.Literal(repr(float(value))))


def leaf(source: Any, axes: str, has_zeros: bool = False) -> PairValue:
    return PairValue(o.Placeholder(Leaf(source, axes, has_zeros)))


ZERO, ONE = constant(0), constant(1)
ROW, COLUMN = PairValue(o.Ramp(0, (1, 0, 0))), PairValue(o.Ramp(0, (0, 1, 0)))


def times(a: PairValue, b: PairValue) -> PairValue:
    if ONE in (a, b):
        return b if a is ONE else a
    return PairValue(SQR, a) if a is b else PairValue(MUL, a, b)


def where(condition: PairValue, a: PairValue, b: PairValue = ZERO) -> PairValue:
    return PairValue(SWITCH, condition, a, b)


def as_number(term: PairValue) -> PairValue:
    return PairValue(NUMBER, term) if term.op in CONDITIONS else term


def as_condition(term: PairValue) -> PairValue:
    if term.op == NUMBER:
        return term.args[0]
    return term if term.op in CONDITIONS else PairValue(NEQ, term, ZERO)


def negation(condition: PairValue) -> PairValue:
    if condition.op in (EQ, NEQ):
        return PairValue(EQ if condition.op == NEQ else NEQ, *condition.args)
    return condition.args[0] if condition.op == NOT else PairValue(NOT, condition)


def walk(
    roots: Iterable[PairValue], stop: Callable[[PairValue], bool] = lambda _: False
) -> list[PairValue]:
    """Every term once, operands first. The operands of those where `stop` holds are left out."""
    seen: dict[PairValue, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        term, ready = stack.pop()
        if ready or stop(term):
            seen[term] = None
        elif term not in seen:
            stack += [(term, True), *((arg, False) for arg in reversed(term.args))]
    return list(seen)


def leaves(roots: Iterable[PairValue]) -> list[PairValue]:
    return [term for term in walk(roots) if term.leaf]


def has_features(root: PairValue) -> bool:
    return "k" in root.all_axes


def feature_leaves(term: PairValue) -> list[PairValue]:
    """The leaves that span the features which `term` varies along."""
    parts = walk([term], stop=lambda part: "k" not in part.axes)
    return [part for part in parts if part.leaf and "k" in part.axes]


def substituted(root: PairValue, change: Callable[[PairValue], PairValue | None]) -> PairValue:
    """`root`, with each term replaced for which `change` gives one."""
    new: dict[PairValue, PairValue] = {}
    for term in walk([root]):
        new[term] = change(term) or term.rebuilt(new[arg] for arg in term.args)
    return new[root]


def swapped(axes: str) -> str:
    return axes.translate(str.maketrans("ij", "ji"))


def transposed(root: PairValue) -> PairValue:
    """The same formula with rows and columns exchanged. It must hold no packed leaf."""

    def swap(term: PairValue) -> PairValue | None:
        if term.leaf:
            return leaf(*term.leaf._replace(axes=swapped(term.leaf.axes)))
        return {ROW: COLUMN, COLUMN: ROW}.get(term)

    return substituted(root, swap)


class Target(NamedTuple):
    """One result: a term, reduced over the axes that are not kept."""

    term: PairValue
    kept: str  # in the order i, j, k; or PACKED
    reduction: str = "sum"  # or "max" or "min"
    dtype: str = "float64"
    needs_pairs: bool = False  # an empty reduction is an error

    @property
    def is_stored(self) -> bool:
        return self.kept in ("ij", PACKED)


IDENTITIES = {"sum": 0.0, "max": float("-inf"), "min": float("inf")}


def spelled(targets: Sequence[Target]) -> str:
    """A text that is the same in any process, for targets whose leaves are numbers."""
    places = {term: n for n, term in enumerate(walk(target.term for target in targets))}
    steps = [(term.op, [places[arg] for arg in term.args]) for term in places]
    return repr((steps, [(places[target.term], *target[1:]) for target in targets]))

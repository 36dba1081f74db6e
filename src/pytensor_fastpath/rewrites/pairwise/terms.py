"""Formulas over a row i, a column j and a feature k: what every backend's loop is made from."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum, auto
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from pytensor_fastpath.compiler.ir.maths import table


class Kind(StrEnum):
    """What a term does. Pickles hold these strings. Most are also those of the IR's operations."""

    LEAF = auto()
    CONSTANT = auto()
    INDEX = auto()  # i or j itself
    FEATURE_SUM = auto()
    FEATURE_MAX = auto()
    NUMBER = auto()  # a condition as 0 or 1
    SINGLE = auto()  # rounded to float32
    SWITCH = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    NEG = auto()
    ABS = auto()
    SQR = auto()
    SQRT = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NEQ = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    # Each function of the maths table is one too. These are the ones that rules look for.
    EXP = auto()
    LOG = auto()
    POW = auto()
    vars().update(
        (name.upper(), name) for name in table.FUNCTIONS if name not in ("exp", "log", "pow")
    )


PAIR = frozenset("ij")
CONDITIONS = (Kind.LT, Kind.LE, Kind.EQ, Kind.NEQ, Kind.AND, Kind.OR, Kind.XOR, Kind.NOT)
OVER_FEATURES = (Kind.FEATURE_SUM, Kind.FEATURE_MAX)
# As an array's axes: one entry for each pair in the rows' runs, and the table of those runs.
PACKED, RUNS = "p", "r"


class Leaf(NamedTuple):
    source: Any  # a variable; inside an Op, the number of an input
    axes: str  # one letter for each of its axes
    has_zeros: bool = False  # a constant mask, whose zeros are structural


class Term:
    """One value of a formula. Equal terms are the same object."""

    op: Kind
    args: tuple["Term", ...]
    payload: Any
    axes: frozenset[str]
    all_axes: frozenset[str]  # those of its leaves, even if they are summed over
    depth: int
    _known: ClassVar[WeakValueDictionary[Any, "Term"]] = WeakValueDictionary()

    def __new__(cls, op: Kind, *args: "Term", payload: Any = None) -> "Term":
        if (term := cls._known.get(key := (op, args, payload))) is None:
            term = cls._known[key] = super().__new__(cls)
            term.op, term.args, term.payload = key
            own = payload.axes.replace(PACKED, "ij") if op is Kind.LEAF else ""
            axes = frozenset(payload if op is Kind.INDEX else own).union(*(a.axes for a in args))
            term.axes = axes - {"k"} if op in OVER_FEATURES else axes
            term.all_axes = frozenset(own).union(*(a.all_axes for a in args))
            term.depth = 1 + max((a.depth for a in args), default=0)
        return term

    @property
    def value(self) -> float | None:
        return float(self.payload) if self.op is Kind.CONSTANT else None

    def rebuilt(self, args: Iterable["Term"]) -> "Term":
        return Term(self.op, *args, payload=self.payload)


def constant(value: Any) -> Term:
    return Term(Kind.CONSTANT, payload=repr(float(value)))  # as text, NaN equals itself


def leaf(source: Any, axes: str, has_zeros: bool = False) -> Term:
    return Term(Kind.LEAF, payload=Leaf(source, axes, has_zeros))


ZERO, ONE = constant(0), constant(1)
ROW, COLUMN = Term(Kind.INDEX, payload="i"), Term(Kind.INDEX, payload="j")


def times(a: Term, b: Term) -> Term:
    if ONE in (a, b):
        return b if a is ONE else a
    return Term(Kind.SQR, a) if a is b else Term(Kind.MUL, a, b)


def where(condition: Term, a: Term, b: Term = ZERO) -> Term:
    return Term(Kind.SWITCH, condition, a, b)


def as_number(term: Term) -> Term:
    return Term(Kind.NUMBER, term) if term.op in CONDITIONS else term


def as_condition(term: Term) -> Term:
    if term.op is Kind.NUMBER:
        return term.args[0]
    return term if term.op in CONDITIONS else Term(Kind.NEQ, term, ZERO)


def negation(condition: Term) -> Term:
    if condition.op in (Kind.EQ, Kind.NEQ):
        return Term(Kind.EQ if condition.op is Kind.NEQ else Kind.NEQ, *condition.args)
    return condition.args[0] if condition.op is Kind.NOT else Term(Kind.NOT, condition)


def walk(roots: Iterable[Term], stop: Callable[[Term], bool] = lambda _: False) -> list[Term]:
    """Every term once, operands first. The operands of those where `stop` holds are left out."""
    seen: dict[Term, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        term, ready = stack.pop()
        if ready or stop(term):
            seen[term] = None
        elif term not in seen:
            stack += [(term, True), *((arg, False) for arg in reversed(term.args))]
    return list(seen)


def leaves(roots: Iterable[Term]) -> list[Term]:
    return [term for term in walk(roots) if term.op is Kind.LEAF]


def has_features(root: Term) -> bool:
    return "k" in root.all_axes


def feature_leaves(term: Term) -> list[Term]:
    """The leaves that span the features which `term` varies along."""
    found = walk([term], stop=lambda part: "k" not in part.axes)
    return [part for part in found if part.op is Kind.LEAF and "k" in part.axes]


def substituted(root: Term, change: Callable[[Term], Term | None]) -> Term:
    """`root`, with each term replaced for which `change` gives one."""
    new: dict[Term, Term] = {}
    for term in walk([root]):
        new[term] = change(term) or term.rebuilt(new[arg] for arg in term.args)
    return new[root]


def swapped(axes: str) -> str:
    return axes.translate(str.maketrans("ij", "ji"))


def transposed(root: Term) -> Term:
    """The same formula with rows and columns exchanged. It must hold no packed leaf."""

    def swap(term: Term) -> Term | None:
        if term.op is Kind.LEAF:
            return Term(Kind.LEAF, payload=term.payload._replace(axes=swapped(term.payload.axes)))
        return Term(Kind.INDEX, payload=swapped(term.payload)) if term.op is Kind.INDEX else None

    return substituted(root, swap)


class Target(NamedTuple):
    """One result: a term, reduced over the axes that are not kept."""

    term: Term
    kept: str  # in the order i, j, k; or PACKED
    reduction: str = "sum"  # or "max" or "min"
    dtype: str = "float64"
    needs_pairs: bool = False  # an empty reduction is an error

    @property
    def is_stored(self) -> bool:
        return self.kept in ("ij", PACKED)


IDENTITIES = {"sum": 0.0, "max": float("-inf"), "min": float("inf")}


def encode(targets: Sequence[Target]) -> tuple[Any, ...]:
    """The targets in plain tuples, which compare, hash and pickle without recursion."""
    places = {term: n for n, term in enumerate(walk(target.term for target in targets))}
    steps = tuple(
        (
            t.op.value,
            tuple(map(places.get, t.args)),
            t.payload[:2] if t.op is Kind.LEAF else t.payload,
        )
        for t in places
    )
    return steps, tuple((places[target.term], *target[1:]) for target in targets)


def decode(formula: tuple[Any, ...]) -> list[Target]:
    steps, targets = formula
    terms: list[Term] = []
    for name, args, payload in steps:
        known = Leaf(*payload) if (op := Kind(name)) is Kind.LEAF else payload
        terms.append(Term(op, *(terms[n] for n in args), payload=known))
    return [Target(terms[place], *rest) for place, *rest in targets]

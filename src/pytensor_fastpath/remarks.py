"""How a rule says "fired" or "declined, because", and how `explain` listens."""

import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph

Shape = tuple[int | None, ...]

_LIBRARIES = (
    str(Path(__file__).parent),
    *(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")),
)


@dataclass(frozen=True)
class Fired:
    """A rule's replacement for the outputs of a node."""

    outputs: Sequence[Variable]
    message: str | None = None  # None for tidying up, which is not worth a remark
    operands: Sequence[Variable] = ()
    bytes_before: int | None = None
    bytes_after: int | None = None
    replaces: Sequence[Variable] | None = None  # in this order, if not the node's outputs


@dataclass(frozen=True)
class Declined:
    """A near miss: the pattern is there, but a precondition fails."""

    reason: str
    remedy: str | None = None
    operands: Sequence[Variable] = ()


Outcome = Fired | Declined | None


@dataclass(frozen=True)
class Remark:
    """What one rule did, or nearly did, at one place in a graph."""

    family: str
    rule: str
    fired: bool
    message: str
    remedy: str | None
    shapes: tuple[Shape, ...]
    bytes_before: int | None
    bytes_after: int | None
    location: str | None


# Every graph that was rewritten while the switch was on. Kept aside, so that pickles stay stock.
BY_GRAPH: WeakKeyDictionary[FunctionGraph, list[Remark]] = WeakKeyDictionary()

_listener: ContextVar[list[Remark] | None] = ContextVar("fastpath_remarks", default=None)


@contextmanager
def collecting() -> Iterator[list[Remark]]:
    """Gather the remarks of every rewrite inside the block."""
    remarks: list[Remark] = []
    token = _listener.set(remarks)
    try:
        yield remarks
    finally:
        _listener.reset(token)


def report(
    fgraph: FunctionGraph, family: str, rule: str, outcome: Fired | Declined, site: Variable
) -> None:
    if isinstance(outcome, Fired):
        message, remedy = outcome.message or "", None
        sizes = (outcome.bytes_before, outcome.bytes_after)
    else:
        message, remedy, sizes = outcome.reason, outcome.remedy, (None, None)
    shapes = tuple(operand.type.shape for operand in outcome.operands)
    location = _user_line([site, *outcome.operands])
    fired = isinstance(outcome, Fired)
    remark = Remark(family, rule, fired, message, remedy, shapes, *sizes, location)
    BY_GRAPH[fgraph].append(remark)
    if (listener := _listener.get()) is not None:
        listener.append(remark)


def _user_line(variables: Iterable[Variable]) -> str | None:
    """Where the first of the variables with a trace into the user's code was made."""
    for variable in variables:
        for trace in getattr(variable.tag, "trace", ()):
            # PyTensor leaves its own frames out, so the last one is its caller.
            if trace and not trace[-1][0].startswith(_LIBRARIES):
                return f"{trace[-1][0]}:{trace[-1][1]}"
    return None

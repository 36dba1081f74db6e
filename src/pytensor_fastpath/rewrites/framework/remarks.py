"""How a rule says "fired" or "declined, because", and how `explain` listens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary

from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph

from pytensor_fastpath.graphs.patterns import declared_shape
from pytensor_fastpath.rewrites.framework.origins import nearest_names, user_line
from pytensor_fastpath.scopes import set_within

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Fired:
    """A rule's replacement for the outputs of a node."""

    outputs: Sequence[Variable]
    message: str | None = None  # None for tidying up, which is not worth a remark
    operands: Sequence[Variable] = ()
    bytes_before: int | None = None
    bytes_after: int | None = None
    replaces: Sequence[Variable] | None = None  # what `outputs` replace; by default the node's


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
    variables: tuple[str, ...] = ()
    _number: int = field(default_factory=count().__next__, repr=False, compare=False)


@dataclass(frozen=True)
class LargeArray:
    """Arrays of one shape that stock's Ops compute, or read as constants, on every call."""

    shape: Shape
    bytes: int | None
    count: int
    location: str | None
    variables: tuple[str, ...]


@dataclass(frozen=True)
class Obstacle:
    """An operation that no kernel holds, so that PyTensor runs it between kernels."""

    operation: str
    reason: str | None
    location: str | None
    variables: tuple[str, ...]


@dataclass
class Record:
    """What `explain` knows of one graph. A rule that emits our Ops keeps its remark on them."""

    remarks: list[Remark] = field(default_factory=list)
    largest: list[LargeArray] = field(default_factory=list)
    obstacles: list[Obstacle] | None = None  # None if the mode fuses nothing
    is_on_gpu: bool = False
    has_small_steps: bool = False  # it holds a scan whose steps are too small to occupy a GPU
    fits_gpu: bool = False  # as the latest pass judged it


# Every graph that was rewritten while the switch was on. Not on the graph, which gets pickled.
BY_GRAPH: WeakKeyDictionary[FunctionGraph, Record] = WeakKeyDictionary()

_listeners: ContextVar[tuple[list[Remark], ...]] = ContextVar("fastpath_remarks", default=())


@contextmanager
def collecting() -> Iterator[list[Remark]]:
    """Gather the remarks of every rewrite inside the block, even if its result is later dropped."""
    remarks: list[Remark] = []
    with set_within(_listeners, (*_listeners.get(), remarks)):
        yield remarks


@contextmanager
def suppress_remarks() -> Iterator[None]:
    """Hides the block's remarks from `collecting`, as when a helper graph is compiled."""
    with set_within(_listeners, ()):
        yield


def is_collecting() -> bool:
    return bool(_listeners.get())


def make_remark(family: str, rule: str, outcome: Fired | Declined, site: Variable) -> Remark:
    if isinstance(outcome, Fired):
        message, remedy = outcome.message or "", None
        sizes = (outcome.bytes_before, outcome.bytes_after)
    else:
        message, remedy, sizes = outcome.reason, outcome.remedy, (None, None)
    shapes = tuple(declared_shape(operand) for operand in outcome.operands)
    origin = user_line([site, *outcome.operands]), nearest_names([*outcome.operands, site])
    remark = Remark(
        family, rule, isinstance(outcome, Fired), message, remedy, shapes, *sizes, *origin
    )
    for listener in _listeners.get():
        listener.append(remark)
    return remark


def kept(fgraph: FunctionGraph) -> list[Remark]:
    """The remarks that hold for the graph as it now stands, in the order of their making."""
    remarks = list(BY_GRAPH.get(fgraph, Record()).remarks)
    graphs = [fgraph]
    for graph in graphs:
        for node in graph.apply_nodes:
            op = getattr(node.op, "core_op", node.op)
            remarks += getattr(op, "remarks", ())
            if hasattr(op, "inner_outputs"):
                graphs.append(op.fgraph)
    return [remark for _, remark in sorted({r._number: r for r in remarks}.items())]

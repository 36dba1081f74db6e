"""What a rule is, and what it knows about the compile that it runs in."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph

from pytensor_fastpath.graphs.patterns import folds
from pytensor_fastpath.graphs.walks import Walk, walked
from pytensor_fastpath.ops import devices
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired, Outcome

T = TypeVar("T")


class Backend(enum.Enum):
    PYTHON = "python"
    C = "c"
    NUMBA = "numba"
    JAX = "jax"


class Stage(enum.IntEnum):
    """When a rule runs, in order. `activation` gives each stage its place."""

    # PyMC's log-probability rewrites, and a `canonicalize` that is asked for by name, fold `eye(k)`
    # before any compile. This stage runs first in both, with no mode and no backend.
    MODEL = enum.auto()
    BEFORE_SCANS = enum.auto()  # a scan is as it was built, and stock's slow scan rewrites are next
    BEFORE_FOLDING = enum.auto()  # constants are not folded, and a gradient's flips have not moved
    CANONICAL = enum.auto()  # the graph is folded, canonical and stabilised, and has no BLAS Ops
    BEFORE_BLAS = enum.auto()  # the products and joins that `CANONICAL` takes are gone
    BEFORE_FUSION = enum.auto()  # the formula is specialised, and stock has not yet fused it
    FUSION = enum.auto()  # this stage takes all that the other rules leave
    AFTER_INPLACE = enum.auto()  # the BLAS Ops and the aliasing are settled


# For rules that must see `eye(k)` before it is folded, and also what canonicalize reveals.
AROUND_FOLDING = (Stage.MODEL, Stage.BEFORE_FOLDING, Stage.CANONICAL)


@dataclass(eq=False)
class Context:
    fgraph: FunctionGraph
    stage: Stage
    backend: Backend | None
    version: int = 0  # how often the pass has changed the graph
    runs: Callable[[str], bool] = lambda name: True  # whether the mode has the rule of that name
    fits_gpu: bool = False  # the graph runs on a GPU that has room for it as written
    _states: dict[type, Any] = field(default_factory=dict)
    _walks: dict[Callable[..., Any], dict[Any, Any]] = field(default_factory=dict)
    _analyses: dict[tuple[Any, ...], tuple[Any, Any]] = field(default_factory=dict)

    @property
    def is_native(self) -> bool:
        """Whether the backend runs our kernels."""
        return self.backend in (Backend.C, Backend.NUMBA)

    @property
    def is_on_gpu(self) -> bool:
        return self.backend is Backend.JAX and devices.is_gpu()

    def state(self, state_type: type[T]) -> T:
        """The one instance of `state_type` that the rules of this pass share."""
        if state_type not in self._states:
            self._states[state_type] = state_type()
        return self._states[state_type]

    def clients(self, variable: Variable) -> list[Apply]:
        return [client for client, _ in self.fgraph.clients[variable]]

    def walked(self, function: Callable[..., Walk[T]], *arguments: Any) -> T:
        """Runs a walk over a variable's ancestors, memoised for the whole pass.

        A replacement keeps a variable's value, so what was found about that value stays true.
        """
        return walked(function, *arguments, known=self._walks.setdefault(function, {}))

    def will_fold(self, x: Variable) -> bool:
        return self.walked(folds, x)

    def analysed(self, analyse: Callable[..., T], values: Any, *options: Any) -> T:
        """`analyse(values, *options)`, cached by address: a gradient reuses the same array."""
        key = (analyse, values.ctypes.data, values.shape, values.strides, values.dtype, options)
        if key not in self._analyses:
            # Holding on to the values keeps their address from being reused.
            self._analyses[key] = values, analyse(values, *options)
        return self._analyses[key][1]


Transform = Callable[[Apply, Context], Outcome]
# Yields each outcome with the variable that its remark should point to.
GraphTransform = Callable[[Context], Iterator[tuple[Variable, Fired | Declined]]]


@dataclass(frozen=True)
class Rule:
    family: str
    name: str
    tracks: tuple[type, ...]
    stages: tuple[Stage, ...]
    transform: Transform
    suits_gpu: bool = False  # whether it runs even where `Context.fits_gpu`


@dataclass(frozen=True)
class GraphRule:
    """A rule for the whole graph. Each outcome that it yields is applied before it goes on."""

    family: str
    name: str
    stages: tuple[Stage, ...]
    transform: GraphTransform
    suits_gpu: bool = False


def rule(
    family: str, tracks: Sequence[type], stages: Sequence[Stage], suits_gpu: bool = False
) -> Callable[[Transform], Rule]:
    """Make a rule that sees the nodes whose Op is of a type in `tracks`."""
    return lambda transform: Rule(
        family, transform.__name__, tuple(tracks), tuple(stages), transform, suits_gpu
    )


def graph_rule(
    family: str, stage: Stage, suits_gpu: bool = False
) -> Callable[[GraphTransform], GraphRule]:
    return lambda transform: GraphRule(family, transform.__name__, (stage,), transform, suits_gpu)

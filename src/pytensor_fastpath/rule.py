"""What a rule is, and what it knows about the compile that it runs in."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph

from pytensor_fastpath.patterns import folds
from pytensor_fastpath.remarks import Outcome
from pytensor_fastpath.walks import Walk, walked

T = TypeVar("T")


class Backend(enum.Enum):
    PYTHON = "python"
    C = "c"
    NUMBA = "numba"
    JAX = "jax"


class Stage(enum.IntEnum):
    """When a rule runs, in order. `activation` gives each stage its place."""

    MODEL = enum.auto()  # while PyMC builds a log-density: no mode, no backend
    FIRST = enum.auto()  # before stock rewrites any scan
    EARLY = enum.auto()  # before constants are folded
    LATE = enum.auto()  # on the canonical graph, before BLAS Ops appear
    FUSION = enum.auto()  # right after that, on what those rules leave
    FINAL = enum.auto()  # after the in-place rewrites


# Before `eye(k)` and its like are folded, and again for what canonicalize brings to light.
BEFORE_FOLDING = (Stage.MODEL, Stage.EARLY, Stage.LATE)


@dataclass(eq=False)
class Context:
    fgraph: FunctionGraph
    stage: Stage
    backend: Backend | None
    memo: dict[Any, Any] = field(default_factory=dict)  # shared by the rules of one pass
    version: int = 0  # how often the pass has changed the graph
    runs: Callable[[str], bool] = lambda name: True  # whether the mode has the rule of that name

    def clients(self, variable: Variable) -> list[Apply]:
        return [client for client, _ in self.fgraph.clients[variable]]

    def walked(self, function: Callable[..., Walk[T]], *arguments: Any) -> T:
        """A walk of a variable's ancestors, which shares its steps with the others of this pass.

        A replacement keeps a variable's value, so what was found about that value stays true.
        """
        return walked(function, *arguments, known=self.memo.setdefault(function, {}))

    def will_fold(self, x: Variable) -> bool:
        return self.walked(folds, x)

    def analysed(self, analyse: Callable[..., T], values: Any, *options: Any) -> T:
        """`analyse(values, *options)`, once a pass: a gradient's matrix is the same memory."""
        key = (analyse, values.ctypes.data, values.shape, values.strides, values.dtype, options)
        if key not in self.memo:
            # Holding on to the values keeps their address from being reused.
            self.memo[key] = values, analyse(values, *options)
        return self.memo[key][1]


Transform = Callable[[Apply, Context], Outcome]


@dataclass(frozen=True)
class Rule:
    family: str
    name: str
    tracks: tuple[type, ...]
    stages: tuple[Stage, ...]
    transform: Transform
    repeats: bool = False  # it looks beyond the node, so any change offers the node again


def rule(
    family: str, tracks: Sequence[type], stages: Sequence[Stage], repeats: bool = False
) -> Callable[[Transform], Rule]:
    """Make a rule that sees the nodes whose Op is of a type in `tracks`."""
    return lambda transform: Rule(
        family, transform.__name__, tuple(tracks), tuple(stages), transform, repeats
    )

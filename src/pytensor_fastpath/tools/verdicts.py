"""The sentences that `explain` begins with."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pytensor.graph.traversal import ancestors

from pytensor_fastpath.rewrites.framework.remarks import Obstacle, Remark

OFF = "The plugin is off, by the switch or for this mode, or for want of a C++ compiler."
_MOST_OBSTACLES = 5
_ADVICE = (
    "That matters only if these steps take much of the time, or must be compiled. "
    "To remove one, compute it in NumPy if it depends on no parameter, "
    "or write it with arithmetic, indexing, sums and matrix products."
)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def near(names: Sequence[str]) -> str:
    return f"For {_listed(names)}: " if names else ""


def _described(obstacle: Obstacle) -> str:
    place = f" at {Path(obstacle.location).name}" if obstacle.location else ""
    names = f", which reads {_listed(obstacle.variables)}" if obstacle.variables else ""
    reason = f", because {obstacle.reason}" if obstacle.reason else ""
    return f"- {obstacle.operation}{place}{names}{reason}."


def verdict(
    subject: str, obstacles: Sequence[Obstacle] | None, remarks: Sequence[Remark]
) -> Iterator[str]:
    if obstacles is None and any(remark.fired for remark in remarks):
        yield f"{subject} is rewritten as shown below, and the mode's own backend runs it."
    elif obstacles is None:
        yield f"{subject} has nothing that a rule rewrites."
    elif not obstacles:
        yield f"{subject} runs as one native program."
    else:
        yield f"{subject} does not run as one native program. PyTensor itself runs these steps:"
        yield from map(_described, obstacles[:_MOST_OBSTACLES])
        if obstacles[_MOST_OBSTACLES:]:
            yield "- Others, which the field `obstacles` lists."
        yield _ADVICE


def scope(model: Any) -> Iterator[str]:
    """What a report on the function that NUTS calls leaves out."""
    yield "This report covers the log-density and its gradient, as NUTS evaluates them."
    if discrete := [model.values_to_rvs[x].name for x in model.discrete_value_vars]:
        yield f"Another step method samples {_listed(discrete)}, with functions that it leaves out."
    data = ancestors([model.rvs_to_values[x] for x in model.observed_RVs])
    if any(x.owner and "Minibatch" in type(x.owner.op).__name__ for x in data):
        yield "For a minibatch, pm.fit compiles a function of its own, which it leaves out too."

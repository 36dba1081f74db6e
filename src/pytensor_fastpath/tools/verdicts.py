"""The sentences that `explain` begins with."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pytensor.graph.traversal import ancestors

from pytensor_fastpath.rewrites.framework.remarks import Obstacle, Remark

OFF = "The plugin is off, by the switch or for this mode, or for want of a C++ compiler."
ON_GPU = "It fits on the GPU as it is written, where most rules would only slow it down."
UNBUILDABLE = (
    "Stock PyMC itself cannot build this model's log-density. "
    "It fails with the plugin off, so the plugin is not the cause."
)
NOT_FOR_GPU = (
    "A GPU is the wrong tool for it: it holds a scan of small steps, and each step waits for a "
    "launch. In the default mode, on the CPU, such a scan is one native loop and far faster."
)
_MOST_OBSTACLES = 5
_NOT_THE_USERS = " in a gradient or a library"
REMEDY = (
    "To remove a step of your own, compute it in NumPy if it is the same in every call, "
    "or write it with arithmetic, indexing, sums and matrix products."
)
_ADVICE = f"Whether that matters, `with fastpath.profile():` shows. {REMEDY}"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def near(names: Sequence[str]) -> str:
    return f"For {_listed(names)}: " if names else ""


def _described(obstacle: Obstacle) -> str:
    place = f" at {Path(obstacle.location).name}" if obstacle.location else _NOT_THE_USERS
    names = f", which reads {_listed(obstacle.variables)}" if obstacle.variables else ""
    reason = f", because {obstacle.reason}" if obstacle.reason else ""
    return f"- {obstacle.operation}{place}{names}{reason}."


def verdict(
    subject: str, obstacles: Sequence[Obstacle] | None, remarks: Sequence[Remark]
) -> Iterator[str]:
    if obstacles is None and any(remark.fired for remark in remarks):
        yield f"{subject} is rewritten as shown below, and the mode's own backend runs it."
    elif obstacles is None:
        yield f"{subject} has nothing that a rule rewrites in this mode."
    elif not obstacles:
        yield f"{subject} runs as one native program."
    else:
        yield f"{subject} does not run as one native program. PyTensor itself runs these steps:"
        yield from map(_described, obstacles[:_MOST_OBSTACLES])
        if obstacles[_MOST_OBSTACLES:]:
            yield "- Others, which the field `obstacles` lists."
        yield _ADVICE


def scope(model: Any, has_gradient: bool) -> Iterator[str]:
    """Sentences on what the report covers, which is NUTS's function, and what it leaves out."""
    if has_gradient:
        yield "This report covers the log-density and its gradient, as NUTS evaluates them."
    else:
        yield "The model has no gradient, so NUTS cannot sample it. This report covers its value."
    if discrete := [model.values_to_rvs[x].name for x in model.discrete_value_vars]:
        yield f"The report leaves out the step method that samples {_listed(discrete)}."
        yield (
            "If that is PyMC's own Gibbs or Metropolis step and has more than a few entries, "
            "the plugin judges each entry by its own terms where it can."
        )
    data = ancestors([model.rvs_to_values[x] for x in model.observed_RVs])
    if any(x.owner and "Minibatch" in type(x.owner.op).__name__ for x in data):
        yield "The report leaves out the function that pm.fit compiles for the minibatch."

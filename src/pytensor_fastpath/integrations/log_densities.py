"""Hands a sampler the log-density that `pm.sample` built to choose it, and would discard."""

from functools import wraps
from types import ModuleType
from typing import Any

from pytensor_fastpath.integrations.runs import current
from pytensor_fastpath.integrations.wrapping import require_parameters


def release(log_density: Any) -> None:
    """Notes that the graph's holder is done with it. The next one may rewrite it in place."""
    if (run := current()) and log_density is run.latest_density:
        run.spare_density = log_density


def register(core: ModuleType) -> None:
    owner = next(x for x in core.Model.__mro__ if "logp" in vars(x))
    require_parameters(logp := owner.logp, "self vars jacobian sum")

    @wraps(logp)
    def hook(self: Any, *args: Any, **options: Any) -> Any:
        if args or options or (run := current()) is None or run.model is not self:
            return logp(self, *args, **options)
        spare, run.spare_density = run.spare_density, None
        run.latest_density = logp(self) if spare is None else None
        return run.latest_density if spare is None else spare

    owner.logp = hook

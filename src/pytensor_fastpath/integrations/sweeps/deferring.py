"""Puts off compiling a Gibbs step's function of the whole model, which a plan seldom needs."""

import sys
from functools import cached_property
from typing import Any

from pytensor_fastpath.integrations.sweeps.planning import Density


class WithoutCompiling:
    """Stands in for the model while PyMC makes the step method, which gets None as its function."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def compile_logp(self, **options: Any) -> None:
        return None


class DeferredLogp:
    """What `model.compile_logp` would have returned, compiled at its first use."""

    def __init__(self, density: Density) -> None:
        self._density = density

    @cached_property
    def f(self) -> Any:
        density, pymc = self._density, sys.modules["pymc"]
        # PyMC compiles for the model in context, which by now may be another.
        return pymc.Model(model=None, check_bounds=density.check_bounds).compile_fn(
            density.logp,
            inputs=[*density.swept, *density.others],
            mode=density.mode,
            point_fn=False,
            on_unused_input="ignore",
        )

    def __call__(self, point: dict[str, Any]) -> Any:
        return self.f(**point)

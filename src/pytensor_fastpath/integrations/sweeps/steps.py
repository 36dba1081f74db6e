"""Hooks into PyMC's three entrywise step methods. They keep their proposals, state and tuning.

An entry's proposal depends on its own value alone, so all are drawn first. A plan then finds the
log ratios that a loop over the entries would. Where it cannot, that loop runs on the same draws.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from types import ModuleType
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import get_mode
from pytensor.graph.traversal import toposort

from pytensor_fastpath import switch
from pytensor_fastpath.integrations.garbage import rare_full_collections
from pytensor_fastpath.integrations.sweeps.colours import is_accepted
from pytensor_fastpath.integrations.sweeps.deferring import DeferredLogp, WithoutCompiling
from pytensor_fastpath.integrations.sweeps.dependence import Array
from pytensor_fastpath.integrations.sweeps.known import Unknown, is_stock
from pytensor_fastpath.integrations.sweeps.planning import Density, SweepPlan, plan
from pytensor_fastpath.integrations.wrapping import require_parameters
from pytensor_fastpath.rewrites.framework.passes import rewrites_data

_log = logging.getLogger("pymc.fastpath")

# With fewer entries, a chain of PyMC's default length does not repay a plan's compile.
_FEWEST_ENTRIES = 8
# Data that outdates a plan within this many sweeps changes too often to plan for.
_FEWEST_SWEEPS = 20

Point = dict[str, Array]


class Sweeper:
    """Holds a step method's plan. It is made at the first sweep, in the process that samples."""

    def __init__(self, density: Density) -> None:
        self.density, self.is_declined = density, False
        self.plan: SweepPlan | None = None
        self._types: list[Any] = []
        self._sweeps = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Sweeper, (self.density,)

    def is_ready(self, point: Point) -> bool:
        values = (point[x.name] for x in (*self.density.swept, *self.density.others))
        types = [(x.shape, x.dtype) for x in values]
        if self.plan and not (types == self._types and self.plan.known.still_holds()):
            self.plan, self.is_declined = None, self._sweeps < _FEWEST_SWEEPS
        if not (self.plan or self.is_declined):
            self._types, self._sweeps = types, 0
            try:
                with rare_full_collections():
                    self.plan = plan(self.density, point)
            except Exception as error:
                if pytensor.config.on_opt_error == "raise" and not isinstance(error, Unknown):
                    raise
                _log.debug("PyMC's own loop sweeps %s (%r)", self.density.swept, error)
                self.is_declined = True
        self._sweeps += 1
        return not self.is_declined

    def sweep(
        self, step: Any, point: Point, q: Array, proposal: Array, wanted: Array | None = None
    ) -> tuple[Array, Array]:
        """Each entry's log ratio at its turn, and whether it accepts its proposal."""
        assert self.plan
        log_uniforms = -step.rng.standard_exponential(len(q))
        order = self.plan.sweep.order(step.rng, wanted)
        others = [np.asarray(point[x.name], x.dtype) for x in self.density.others]
        ratios = None
        with np.errstate(invalid="ignore"), suppress(Exception):  # the loop raises what PyMC would
            ratios = self.plan.sweep(q, proposal, log_uniforms, order, others)
        if ratios is None:
            ratios = one_by_one(step, point, q, proposal, log_uniforms, order)
        return ratios, is_accepted(ratios, log_uniforms)


def _with_entries(step: Any, point: Point, q: Array) -> Point:
    point, start = dict(point), 0
    for x in step.vars:
        old = point[x.name]
        point[x.name] = q[start : start + old.size].reshape(old.shape).astype(old.dtype)
        start += old.size
    return point


def one_by_one(
    step: Any, point: Point, q: Array, proposal: Array, log_uniforms: Array, order: Array
) -> Array:
    """The log ratios by the step method's own function, which evaluates the whole model."""
    for name, shared in getattr(step, "shared", {}).items():
        shared.set_value(point[name], borrow=True)
    is_gibbs = hasattr(step, "fs")
    current = step.fs[0](point) if is_gibbs else 0.0
    q, moved, ratios = q.copy(), q.copy(), np.zeros(len(q))
    for entry in order[q[order] != proposal[order]]:
        moved[entry] = proposal[entry]
        if is_gibbs:
            proposed = step.fs[0](_with_entries(step, point, moved))
        else:
            proposed = step.delta_logp(moved, q)
        ratios[entry] = proposed - current
        if is_accepted(ratios[entry], log_uniforms[entry]):
            q[entry], current = proposal[entry], proposed if is_gibbs else 0.0
        moved[entry] = q[entry]
    return ratios


def _binary(step: Any, q: Array, sweep: Callable[..., Any]) -> tuple[Array, dict[str, Any]]:
    proposal = np.where(step.rng.random(len(q)) < step.transit_p, 1 - q, q).astype(q.dtype)
    _, accepted = sweep(proposal, None if step.shuffle_dims else np.array(step.order))
    return np.where(accepted, proposal, q), {}


def _categorical(step: Any, q: Array, sweep: Callable[..., Any]) -> tuple[Array, dict[str, Any]]:
    order, counts = step._fastpath_categories
    proposal = step.rng.integers(counts - 1, size=len(q))
    proposal = (proposal + (proposal >= q)).astype(q.dtype)
    _, accepted = sweep(proposal, None if step.shuffle_dims else order)
    return np.where(accepted, proposal, q), {}


def _metropolis(step: Any, q: Array, sweep: Callable[..., Any]) -> tuple[Array, dict[str, Any]]:
    if not step.steps_until_tune and step.tune:
        tune = sys.modules[type(step).__module__].tune
        step.scaling = tune(step.scaling, step.accepted_sum / float(step.tune_interval))
        step.steps_until_tune = step.tune_interval
        step.accepted_sum[:] = 0
    jumps = step.proposal_dist(rng=step.rng) * step.scaling
    jumps = np.where(step.discrete, np.round(jumps), jumps)
    proposal = (q + (jumps.astype("int64") if step.all_discrete else jumps)).astype(q.dtype)
    ratios, accepted = sweep(proposal)
    step.accept_rate_iter[:], step.accepted_iter[:] = ratios, accepted
    step.accepted_sum += accepted
    step.steps_until_tune -= 1
    # PyMC 5 reports the mean ratio, and PyMC 6 caps each at one.
    is_capped = "minimum" in type(step).astep.__code__.co_names
    accept = np.exp(np.minimum(ratios, 0) if is_capped else ratios).mean()
    stats = {"scaling": np.mean(step.scaling), "accept": accept, "accepted": accepted.mean()}
    return np.where(accepted, proposal, q), stats


def _prepare(step: Any, model: Any, options: dict[str, Any]) -> Density | None:
    """Gives the step method a sweeper, and returns its density, unless PyMC's loop is to run."""
    entries = getattr(step, "dimcats", getattr(step, "order", getattr(step, "enum_dims", ())))
    compile_options = dict(options.get("compile_kwargs") or {})
    mode = get_mode(compile_options.pop("mode", None))
    if len(entries) < _FEWEST_ENTRIES or compile_options or not rewrites_data(mode):
        return None
    if hasattr(step, "dimcats"):
        if options.get("proposal", "uniform") != "uniform":
            return None
        order, counts = np.array(step.dimcats).T
        # NumPy draws several times faster under one bound than under an array of them.
        counts = counts[0] if (counts == counts[0]).all() else counts[np.argsort(order)]
        step._fastpath_categories = order, counts
    others = [x for x in model.value_vars if x not in step.vars]
    may_stray = hasattr(step, "enum_dims")
    density = Density(model.logp(), list(step.vars), others, model.check_bounds, may_stray, mode)
    step._fastpath_sweeper = Sweeper(density)
    return density


def _whole_logp(model: Any, density: Density | None, options: dict[str, Any]) -> Any:
    """A user's Op may compile slowly, so that is done once here, and not in each chain."""
    if density and all(is_stock(node.op) for node in toposort([density.logp])):
        return DeferredLogp(density)
    return model.compile_logp(**options.get("compile_kwargs") or {})


def _hook(step_class: Any, update: Callable[..., tuple[Array, dict[str, Any]]]) -> None:
    stock_init, is_gibbs = step_class.__init__, update is not _metropolis

    @wraps(stock_init)
    def __init__(self: Any, *args: Any, **options: Any) -> None:
        if not (switch.is_enabled() and type(self) is step_class):
            stock_init(self, *args, **options)
            return
        model = sys.modules["pymc"].modelcontext(options.get("model"))
        stock_init(
            self, *args, **options | {"model": WithoutCompiling(model) if is_gibbs else model}
        )
        density = _prepare(self, model, options)
        if is_gibbs and self.fs == [None]:
            self.fs = [_whole_logp(model, density, options)]

    @wraps(step_class.step)
    def step(self: Any, point: Point) -> Any:
        sweeper = vars(self).get("_fastpath_sweeper")
        # A user may have put another method on the instance.
        has_own_astep = getattr(self.astep, "__module__", None) != step_class.__module__
        if has_own_astep or not (sweeper and switch.is_enabled() and sweeper.is_ready(point)):
            return super(step_class, self).step(point)
        q = np.concatenate([point[x.name].ravel() for x in self.vars])
        q, stats = update(self, q, partial(sweeper.sweep, self, point, q))
        return _with_entries(self, point, q), [stats]

    step_class.__init__, step_class.step = __init__, step


def register(module: ModuleType) -> None:
    updates = {
        module.BinaryGibbsMetropolis: _binary,
        module.CategoricalGibbsMetropolis: _categorical,
        module.Metropolis: _metropolis,
    }
    require_parameters(module.tune, "scale acc_rate")
    for step_class in updates:
        require_parameters(step_class.__init__, "self vars *, model compile_kwargs")
        require_parameters(step_class.step, "self point")
        if "step" in vars(step_class):
            raise TypeError(f"{step_class.__name__} has a new way to step")
    for step_class, update in updates.items():
        _hook(step_class, update)

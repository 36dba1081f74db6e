"""The table of all hooks into PyTensor, PyMC and nutpie, and their installation.

A hook is installed once its host's module is imported. It first checks that its target is as
expected. If not, that hook alone stays off, and a warning says what is lost.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

from wrapt import register_post_import_hook

from pytensor_fastpath import support, switch
from pytensor_fastpath.integrations import (
    correlations,
    gradient_check,
    kronecker,
    leapfrog,
    log_densities,
    nutpie_imports,
    nutpie_models,
    overheads,
    python_mode,
    reuse,
    trajectories,
)
from pytensor_fastpath.integrations.compiling import compile_in_run
from pytensor_fastpath.integrations.predictions import batches
from pytensor_fastpath.integrations.sampling import as_one_prediction, as_one_run, within_support
from pytensor_fastpath.integrations.wrapping import require_parameters, wrap
from pytensor_fastpath.link import choosing
from pytensor_fastpath.rewrites.families import FAMILIES, RULES
from pytensor_fastpath.rewrites.framework.passes import RulePass
from pytensor_fastpath.rewrites.framework.rule import Stage
from pytensor_fastpath.rewrites.series.rules import series_factor


class Hook(NamedTuple):
    module: str  # where the target is defined: with `autoload`, its package is half imported
    install: Callable[[ModuleType], None]  # raises if the target is not as expected
    loss: str  # what users lose while the hook is off
    is_for_our_ops: bool = False  # public Ops need this hook even while the rules are off

    @property
    def host(self) -> str:
        return self.module.partition(".")[0]


def _wrapping(name: str, hook: Callable[..., Any], parameters: str) -> Callable[[ModuleType], None]:
    def install(module: ModuleType) -> None:
        require_parameters(getattr(module, name), parameters)
        wrap(module, name, hook)

    return install


def _hand_over(linker: str, module: ModuleType) -> None:
    require_parameters(getattr(module, linker).accept, "self fgraph no_recycling profile")
    choosing.take_over(getattr(module, linker))


def _add_model_rules(module: ModuleType) -> None:
    # PyMC's canonicalize is a snapshot, which lacks our pass if PyMC was imported first.
    rewrites = RulePass(Stage.MODEL, RULES)
    module.logprob_rewrites_db.register("fastpath_model", rewrites, "basic", position=-1)
    # Only now does a density hold its Cholesky factor, and ADVI differentiates it as it stands.
    factors = RulePass(Stage.MODEL, [series_factor])
    module.logprob_rewrites_db.register("fastpath_series", factors, "cleanup", position=100)


def _add_sweeps(module: ModuleType) -> None:
    import_module("pytensor_fastpath.integrations.sweeps.steps").register(module)


def _add_numba_forms(_: ModuleType) -> None:
    for name in ("link.numba_call", "rewrites.loops.numba_forms", "stored.numba_forms"):
        import_module(f"pytensor_fastpath.{name}")


def _add_jax_forms(_: ModuleType) -> None:
    families = (f"rewrites.{name}" for name in FAMILIES)
    for package in (*families, "stored", "ops", "ops.labels", "ops.relations"):
        if find_spec(name := f"pytensor_fastpath.{package}.jax_forms"):
            import_module(name)


_REREADS = "{} computes what depends on the data alone at every step".format

HOOKS = (
    Hook(
        "pytensor.link.numba.linker",
        partial(_hand_over, "NumbaLinker"),
        "functions wait for Numba's compiler",
    ),
    Hook("pytensor.link.vm", partial(_hand_over, "VMLinker"), "functions wait for the C compiler"),
    Hook("pytensor.graph.rewriting.basic", overheads.register, "rewriting takes a fifth longer"),
    Hook("pytensor.scan.op", python_mode.register, "initial points wait for the C compiler"),
    Hook(
        "pytensor.link.numba.dispatch",
        _add_numba_forms,
        "Numba calls the plugin's Ops through Python",
        is_for_our_ops=True,
    ),
    Hook(support.JAX_DISPATCH, _add_jax_forms, "no rule fires on JAX", is_for_our_ops=True),
    Hook("pymc.distributions.multivariate", kronecker.register, support.KRONECKER_LOSS),
    Hook("pymc.distributions.multivariate", correlations.register, "LKJ draws compile slowly"),
    Hook("pymc.logprob.rewriting", _add_model_rules, "one-hot matrices may be built in full"),
    Hook(
        "pymc.pytensorf",
        _wrapping("compile", compile_in_run, "inputs outputs random_seed mode"),
        _REREADS("every sampler"),
    ),
    Hook(
        "pymc.sampling.mcmc", _wrapping("sample", as_one_run, "*, model step"), _REREADS("sample")
    ),
    Hook("pymc.sampling.mcmc", gradient_check.register, "sample builds each gradient twice"),
    Hook("pymc.pytensorf", reuse.register, "each fit rewrites its graphs again"),
    Hook("pymc.model.core", log_densities.register, "sample builds each log-density twice"),
    Hook("pymc.sampling.mcmc", nutpie_imports.register, "nutpie imports ArviZ's plots and Numba"),
    Hook(
        "pymc.smc.sampling",
        _wrapping("sample_smc", as_one_run, "*, model kernel"),
        _REREADS("sample_smc"),
    ),
    Hook(
        "pymc.tuning.starting", _wrapping("find_MAP", as_one_run, "*, model"), _REREADS("find_MAP")
    ),
    Hook(
        "pymc.sampling.forward",
        _wrapping("sample_prior_predictive", as_one_run, "*, model"),
        _REREADS("sample_prior_predictive"),
    ),
    Hook("pymc.backends.arviz", batches.register_trace, "log-likelihoods loop in Python"),
    Hook("pymc.sampling.forward", batches.register_predictives, "predictives loop in Python"),
    *(
        Hook(module, _wrapping(name, as_one_prediction, "*, model"), _REREADS(name))
        for module, name in (
            ("pymc.stats.log_density", "compute_log_density"),
            ("pymc.sampling.forward", "sample_posterior_predictive"),
            ("pymc.sampling.deterministic", "compute_deterministics"),
        )
    ),
    Hook(
        "pymc.variational.inference",
        _wrapping("fit", as_one_run, "*, model method"),
        _REREADS("fit"),
    ),
    Hook(
        "pymc.smc.kernels",
        _wrapping("_logp_forw", within_support, "point out_vars"),
        "SMC may raise IndexError where a discrete parameter is an index",
    ),
    Hook(
        "pymc.step_methods.metropolis",
        _add_sweeps,
        "Gibbs and Metropolis steps evaluate the whole model for each entry",
    ),
    Hook(
        "pymc.step_methods.hmc.base_hmc",
        leapfrog.register,
        "PyMC's own NUTS checks its input at every step",
    ),
    Hook("pymc.step_methods.hmc.nuts", trajectories.register, "PyMC's own NUTS steps in NumPy"),
    Hook("nutpie.compile_pymc", nutpie_models.register, "nutpie waits for Numba's compiler"),
    Hook(
        "nutpie.sample",
        _wrapping("sample", nutpie_models.raising_own_errors, "compiled_model"),
        "nutpie reports a model's exception as a code",
    ),
)


def _warn(cause: str, hooks: list[Hook], remedy: str = "") -> None:
    if switch.requested() is not False:
        losses = "; ".join(hook.loss for hook in hooks)
        warnings.warn(f"{cause}. So {losses}.{remedy}", stacklevel=2)


@cache  # so that it warns once
def _is_tested(host: str) -> bool:
    """Whether to hook this version. Hooks can check signatures, but not how a host uses them."""
    if host == "pytensor" or switch.requested() or not (obstacle := support.untested(host)):
        return True
    remedy = " To force the hooks on, set PYTENSOR_FASTPATH=1."
    _warn(f"{obstacle}, and does not hook into it", [x for x in HOOKS if x.host == host], remedy)
    return False


def _install(hook: Hook, module: ModuleType) -> None:
    try:
        if _is_tested(hook.host):
            hook.install(module)
    except Warning:
        raise  # the user has made warnings errors
    except Exception as error:
        support.unhooked.add(hook.module)
        _warn(f"pytensor-fastpath cannot hook into {hook.module} ({error!r})", [hook])


@cache  # once, even if the package is reloaded
def install(is_for_our_ops: bool) -> None:
    for hook in HOOKS:
        if hook.is_for_our_ops == is_for_our_ops:
            register_post_import_hook(partial(_install, hook), hook.module)

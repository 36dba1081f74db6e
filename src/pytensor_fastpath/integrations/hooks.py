"""The hooks by which a sampling run fixes its model's data. Nothing else changes PyMC or nutpie.

A run's entry point says which data cannot change. PyMC's `compile`, which all its samplers and
nutpie call, then hands PyTensor the graph with that data fixed. The model is left as it was.
"""

import inspect
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from importlib.metadata import version
from types import ModuleType
from typing import Any

import numpy as np
import pytensor.tensor as pt
from wrapt import register_post_import_hook

from pytensor_fastpath import support, switch
from pytensor_fastpath.compiler.codegen import threads
from pytensor_fastpath.integrations import kronecker
from pytensor_fastpath.integrations.compiling import compile_in_run, recompiled
from pytensor_fastpath.integrations.nutpie_models import compiled_for_nutpie, naming_errors
from pytensor_fastpath.integrations.runs import (
    current,
    data_for_a_run,
    running,
    step_methods,
    takes_user_callbacks,
)
from pytensor_fastpath.integrations.wrapping import wrap

# Unless it is told otherwise, PyMC runs no more chains than this at once.
_MOST_DEFAULT_CORES = 4


def _one_run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments | kwargs
        model = sys.modules["pymc"].modelcontext(arguments.get("model"))
        data = {} if takes_user_callbacks(arguments, model) else data_for_a_run(model)
    except (TypeError, AttributeError):  # a faulty call, which PyMC reports in its own words
        data, arguments, model = {}, {}, None
    worth_it = not all(fixed.is_length for fixed in data.values())
    steps = step_methods(arguments.get("step")) if worth_it else []
    is_short = original.__name__ == "find_MAP"
    with (
        running(data, model, is_short),
        recompiled(steps),
        _sharing_cores(**arguments),
        naming_errors(model),
    ):
        return original(*args, **kwargs)


def _sharing_cores(
    blas_cores: Any = "auto", cores: Any = None, chains: Any = None, **others: Any
) -> AbstractContextManager[None]:
    """PyMC applies `blas_cores` itself only where it does not fork. By default it is `cores`."""
    total = cores if isinstance(blas_cores, str) else blas_cores
    at_once = cores if isinstance(cores, int) else _MOST_DEFAULT_CORES
    at_once = min(at_once, chains) if isinstance(chains, int) else at_once
    return threads.shared(total if isinstance(total, int) else None, at_once)


def _compile_for_nutpie(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    is_known = version("nutpie").startswith("0.16.") and not args  # we read its internals
    return compiled_for_nutpie(original, **options) if is_known else original(*args, **options)


def _within_support(
    original: Callable[..., Any], point: Any, out_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    """SMC evaluates the likelihood apart from the prior, and so at impossible indices too."""
    model = run.model if (run := current()) else None
    if model is not None and model.discrete_value_vars:
        prior = model.logp([model.values_to_rvs[x] for x in model.discrete_value_vars])
        out_vars = [pt.where(pt.isneginf(prior), -np.inf, x) for x in out_vars]
    return original(point, out_vars, *args, **kwargs)


@cache  # so that it warns once
def pymc_is_supported() -> bool:
    obstacle, wanted = support.pymc_obstacle(), switch.requested()
    if obstacle and wanted is None:
        warnings.warn(
            f"{obstacle}, so it does not hook into PyMC, and models gain less."
            " To force it to, set PYTENSOR_FASTPATH=1.",
            stacklevel=2,
        )
    return obstacle is None or bool(wanted)


def _install(name: str, hook: Callable[..., Any], module: ModuleType) -> None:
    if pymc_is_supported():
        wrap(module, name, hook)


def _register_densities(module: ModuleType) -> None:
    if pymc_is_supported():
        kronecker.register(module)


def install() -> None:
    """Where each is defined: with `autoload`, the package itself is still half imported."""
    for module, name, hook in (
        ("pymc.pytensorf", "compile", compile_in_run),
        ("pymc.sampling.mcmc", "sample", _one_run),
        ("pymc.smc.sampling", "sample_smc", _one_run),
        ("pymc.smc.kernels", "_logp_forw", _within_support),
        ("pymc.tuning.starting", "find_MAP", _one_run),
        ("pymc.variational.inference", "fit", _one_run),
        ("nutpie.compile_pymc", "_compile_pymc_model_numba", _compile_for_nutpie),
    ):
        register_post_import_hook(partial(_install, name, hook), module)
    register_post_import_hook(_register_densities, "pymc.distributions.multivariate")

"""Makes a call of one of PyMC's samplers a run, during which the model's data is fixed.

The entry point says which data cannot change. PyMC's `compile`, which all its samplers and nutpie
call, then hands PyTensor the graph with that data fixed. The model is left as it was.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pytensor_fastpath.compiler.codegen import threads
from pytensor_fastpath.compiler.runtime.running import compile_ahead
from pytensor_fastpath.integrations.compiling import recompiled
from pytensor_fastpath.integrations.predictions import loop
from pytensor_fastpath.integrations.runs import (
    current,
    data_for_a_run,
    running,
    step_methods,
    takes_user_callbacks,
)
from pytensor_fastpath.link import launching

# Unless it is told otherwise, PyMC runs no more chains than this at once.
_MOST_DEFAULT_CORES = 4


def as_one_run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments | kwargs
        model = sys.modules["pymc"].modelcontext(arguments.get("model"))
        data = {} if takes_user_callbacks(arguments, model) else data_for_a_run(model)
    except (TypeError, AttributeError):  # a faulty call, which PyMC reports in its own words
        data, arguments, model = {}, {}, None
    has_data = not all(fixed.is_length for fixed in data.values())
    steps = step_methods(arguments.get("step")) if has_data else []
    is_short = original.__name__ in ("find_MAP", "sample_prior_predictive")
    compile_ahead(*launching.ROUTINES)
    with (
        running(data, model, is_short=is_short, iterations=_iterations(**arguments)),
        recompiled(steps),
        _sharing_cores(**arguments),
    ):
        return original(*args, **kwargs)


def as_one_prediction(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For the functions that evaluate a model once for each posterior draw."""
    with running({}, predicts=True, iterations=_draws(*args[:1], **kwargs)):
        compile_ahead(*loop.ROUTINES)
        return original(*args, **kwargs)


def _draws(first: Any = None, /, sample_dims: Any = None, **others: Any) -> int | None:
    """How many draws a prediction is given. None for a faulty call, which PyMC reports."""
    trace = next((others[name] for name in ("trace", "idata", "dataset") if name in others), first)
    with suppress(AttributeError, KeyError, TypeError):
        if isinstance(trace, list):
            return len(trace)
        if hasattr(trace, "nchains"):
            return len(trace) * trace.nchains
        sizes = getattr(trace, others.get("group") or "posterior", trace).sizes
        return prod(sizes[dim] for dim in sample_dims or ("chain", "draw"))
    return None


def _iterations(draws: Any = 1000, tune: Any = None, chains: Any = None, **others: Any) -> Any:
    """Of a call of `pm.sample`. A count that is left out is taken at PyMC's largest default."""
    counts = draws, 1000 if tune is None else tune, chains or _MOST_DEFAULT_CORES
    is_valid = all(isinstance(n, int | np.integer) for n in counts)
    return (counts[0] + counts[1]) * counts[2] if is_valid else None


def _sharing_cores(
    blas_cores: Any = "auto", cores: Any = None, chains: Any = None, **others: Any
) -> AbstractContextManager[None]:
    """Shares `blas_cores` (by default `cores`) among chains. PyMC does so only without fork."""
    total = cores if isinstance(blas_cores, str) else blas_cores
    at_once = cores if isinstance(cores, int) else _MOST_DEFAULT_CORES
    at_once = min(at_once, chains) if isinstance(chains, int) else at_once
    return threads.shared(total if isinstance(total, int) else None, at_once)


def within_support(
    original: Callable[..., Any], point: Any, out_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    """Gives -inf outside the prior's support, where SMC evaluates the likelihood at bad indices."""
    model = run.model if (run := current()) else None
    if model is not None and model.discrete_value_vars:
        prior = model.logp([model.values_to_rvs[x] for x in model.discrete_value_vars])
        out_vars = [pt.where(pt.isneginf(prior), -np.inf, x) for x in out_vars]
    return original(point, out_vars, *args, **kwargs)

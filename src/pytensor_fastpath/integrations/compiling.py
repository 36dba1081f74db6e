"""Compiles PyMC's functions with a run's data fixed, also those that were compiled before it."""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pytensor import In
from pytensor.compile.mode import get_mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import substitute
from pytensor_fastpath.integrations.expiring import expire
from pytensor_fastpath.integrations.garbage import rare_full_collections
from pytensor_fastpath.integrations.reuse import reusing
from pytensor_fastpath.integrations.runs import Run, current, data_for_a_run, is_pymcs
from pytensor_fastpath.integrations.shapes import with_shapes
from pytensor_fastpath.rewrites.data.fixing import with_fixed_data
from pytensor_fastpath.rewrites.data.hoisting import repays_fixing
from pytensor_fastpath.rewrites.data.open_rows import with_open_rows
from pytensor_fastpath.rewrites.framework.passes import rewrites_data

# These rules sort or factorise all the data, which takes as long as hundreds of evaluations.
_SLOW_TO_REPAY = [
    f"fastpath_{rule}"
    for rule in ("collapse_rows", "sufficient_statistics", "sort_rows", "tabulate_terms")
]
# For each function's graph, a callable that compiles it again, in a run or with other data.
_recipes: WeakKeyDictionary[Any, Callable[[], Any]] = WeakKeyDictionary()


def _fixed_graph(
    run: Run, inputs: Any, outputs: Any, updates: Mapping[Variable, Variable]
) -> tuple[list[Any], Any, dict[Variable, Variable]] | None:
    is_list = isinstance(outputs, list | tuple)
    graph = [*(outputs if is_list else [outputs]), *updates.values()]
    if not all(isinstance(x, Variable) for x in graph):
        return None
    # A predictive's inputs are random variables. Rebuilt on the data, they would be drawn anew.
    if roots := {x: x.type(x.name) for x in inputs if isinstance(x, Variable) and x.owner}:
        inputs, graph = [roots.get(x, x) for x in inputs], substitute(graph, roots)
    if any(isinstance(x, In) and x.variable.owner for x in inputs):
        return None
    # A log-likelihood is compiled from a copy of the model, which has its own data.
    model = sys.modules["pymc"].Model.get_context(error_if_none=False)
    fixable = data_for_a_run(model) if run.predicts and model else run.data
    data = {x: fixed for x, fixed in fixable.items() if x not in updates}
    parameters = [] if run.model is None else run.model.value_vars
    shaped = with_shapes(graph, inputs, parameters, lambda: run.shapes)
    new = with_open_rows(graph, data, run.open_rows) if run.open_rows and not shaped else None
    if (new := new or with_fixed_data(graph, data, shaped)) is None:
        return None
    if run.predicts and not repays_fixing(new, run.iterations or 0):
        return None
    count = len(graph) - len(updates)
    return (
        [shaped.get(x, x) for x in inputs],
        new[:count] if is_list else new[0],
        dict(zip(updates, new[count:], strict=True)),
    )


def _seed_as_written(outputs: Any, random_seed: Any) -> None:
    """PyMC seeds generators in the order in which it finds them, which fixed shapes may change."""
    pytensorf = sys.modules["pymc.pytensorf"]
    if random_seed is not False:
        pytensorf.reseed_rngs(list(pytensorf.collect_default_updates(outputs)), random_seed)


def _only_share_inputs(givens: Any) -> bool:
    """Whether they only make inputs shared, as NUTS does with those that other steps sample."""
    return all(
        isinstance(new, SharedVariable)
        and not (old.owner or isinstance(old, SharedVariable | Constant))
        for old, new in dict(givens or {}).items()
    )


@rare_full_collections()
@reusing()
def compile_in_run(
    original: Callable[..., Any],
    inputs: Any,
    outputs: Any,
    random_seed: Any = None,
    mode: Any = None,
    *rest: Any,
    **options: Any,
) -> Any:
    # These arguments name variables of the original graph, which fixing the data would replace.
    if rest or options.get("return_updates") or not _only_share_inputs(options.get("givens")):
        return original(inputs, outputs, random_seed, mode, *rest, **options)
    run, updates = current(), dict(options.get("updates") or {})
    # A function without inputs, as in `pm.draw`, is called too seldom to gain, except for a prior.
    gains = bool(inputs or updates or (run and run.is_short)) and rewrites_data(get_mode(mode))
    if not gains:
        return original(inputs, outputs, random_seed, mode, **options)
    model = sys.modules["pymc"].Model.get_context(error_if_none=False)
    model_ref = nullcontext if model is None else weakref.ref(model)

    def recompile() -> Any:
        with model_ref() or nullcontext():  # PyMC reads the model's `check_bounds`
            return compile_in_run(original, inputs, outputs, random_seed, mode, **options)

    run_mode = get_mode(mode).excluding(*_SLOW_TO_REPAY) if run and run.is_short else mode
    if run and (fixed := _fixed_graph(run, inputs, outputs, updates)):
        function = original(*fixed[:2], random_seed, run_mode, **options | {"updates": fixed[2]})
        if not (inputs or updates):
            _seed_as_written(outputs, random_seed)
        run.endings.append(partial(expire, function, recompile))
    else:
        function = original(inputs, outputs, random_seed, run_mode, **options)
    _recipes[function.maker.fgraph] = recompile
    return function


def recipe_of(function: Any) -> Callable[[], Any]:
    """A callable that compiles the function again, with the data of the run then in progress."""
    return _recipes.get(function.maker.fgraph, lambda: function)


def _compiled_again(function: Any) -> Any:
    new = recipe_of(function)()
    new.trust_input = function.trust_input
    return new


@contextmanager
def recompiled(steps: list[Any]) -> Iterator[None]:
    """Swaps in recompiled functions, as the user's step methods hold ones from before the run."""
    places = list(_functions_in(steps))
    new = {function: _compiled_again(function) for function in {place[2] for place in places}}
    try:
        for holder, key, function in places:
            holder[key] = new[function]
        yield
    finally:
        for holder, key, function in places:
            holder[key] = function


def _functions_in(steps: list[Any]) -> Iterator[tuple[Any, Any, Any]]:
    holders: list[Any] = [steps]
    seen = set()
    for holder in holders:
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            may_hold = (
                is_pymcs(value) and hasattr(value, "__dict__") and not hasattr(value, "free_RVs")
            )
            if isinstance(value, compat.Function):
                yield holder, key, value
            elif (may_hold or isinstance(value, list)) and id(value) not in seen:
                seen.add(id(value))
                holders.append(vars(value) if may_hold else value)

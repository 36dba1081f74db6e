"""Compiles a model for nutpie 0.16, as native functions that need no wrapper from Numba."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_double
from functools import cache, partial
from inspect import signature
from types import ModuleType
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.type import DenseTensorType

from pytensor_fastpath import switch
from pytensor_fastpath.compiler.codegen.background import meanwhile
from pytensor_fastpath.compiler.frontend.translation import dtype_of
from pytensor_fastpath.compiler.runtime.running import compile_ahead
from pytensor_fastpath.integrations import nutpie_calls
from pytensor_fastpath.integrations.compiling import recipe_of
from pytensor_fastpath.integrations.garbage import rare_full_collections
from pytensor_fastpath.integrations.nutpie_graphs import Functions, functions_of
from pytensor_fastpath.integrations.nutpie_plans import NutpiePlan
from pytensor_fastpath.integrations.reuse import reusing
from pytensor_fastpath.integrations.runs import Data, current, data_for_a_run, running
from pytensor_fastpath.integrations.wrapping import require_parameters, wrap
from pytensor_fastpath.link.linker import is_linked_natively
from pytensor_fastpath.rewrites.data.open_rows import is_stand_in, most_open_rows
from pytensor_fastpath.rewrites.fusion.ops import FusedLoops

# The fields of nutpie's compiled model. nutpie 0.16.8 lacks the newer ones.
_NEWER_FIELDS = {"reparameterized_names", "shared_var_keys"}
_FIELDS = _NEWER_FIELDS | {
    *("compiled_logp_func", "compiled_expand_func", "logp_func", "expand_func", "user_data"),
    *("initial_point_func", "shared_data", "n_expanded", "shape_info", "dims"),
    *("_n_dim", "_shapes", "_coords"),
}


def _snapshot(value: Any, dtype: Any = None) -> Any:
    (copy := np.array(value, dtype, order="C")).flags.writeable = False
    return copy


def _live_data(plans: Sequence[NutpiePlan]) -> dict[Variable, Any]:
    return {x: value for plan in plans for x, value in plan.data.items() if not is_stand_in(x)}


def _compiled_plan(
    function: Any, live: Mapping[Variable, Any], sizes: Sequence[int], point: Any
) -> NutpiePlan:
    """A program compiles at its first call, for which a chain's thread has too little stack."""
    shared, (length, expanded) = function.get_shared(), sizes
    data = {x: live[x] if x in live else _snapshot(x.get_value(borrow=True)) for x in shared}
    plan = NutpiePlan(function.maker.fgraph, data)
    user_data = np.full(2, plan.address, "int64")
    arrays = np.array(point, "float64"), np.empty(length), np.empty(1), np.empty(expanded)
    at, gradient, value, draw = (x.ctypes.data_as(POINTER(c_double)) for x in arrays)
    log_density, expand = (entry.ctypes for entry in nutpie_calls.entry_points())
    if len(function.maker.fgraph.outputs) == 2:
        log_density(length, at, gradient, value, user_data.ctypes.data)
    else:
        expand(length, expanded, at, draw, user_data.ctypes.data)
    if plan.errors and not isinstance(error := plan.errors.pop(), Exception):
        raise error  # as after Ctrl-C. Any other may not be raised at another point.
    return plan


def _native_fields(plans: Sequence[NutpiePlan]) -> dict[str, Any]:
    """The fields of a compiled model that depend on its data."""
    return {
        "user_data": np.array([plan.address for plan in plans], "int64"),
        "plans": plans,
        "shared_data": {x.name: value for x, value in _live_data(plans).items()},
    }


def _planned(graphs: Functions) -> dict[Any, NutpiePlan] | None:
    """The log-density and the expansion, each with its plan. None unless both can be native."""
    if not (_is_fused(graphs.log_density) and _can_run_natively(graphs.log_density)):
        return None
    planned = partial(_compiled_plan, live={}, sizes=graphs.sizes, point=graphs.initial_point(0))
    expansions = {}

    def plan_expansion() -> None:
        if _can_run_natively(function := graphs.compile_expansion()):
            expansions[function] = planned(function)

    with meanwhile(plan_expansion):
        plan = planned(graphs.log_density)
    return {graphs.log_density: plan, **expansions} if expansions else None


def register(host: ModuleType) -> None:
    """Wraps nutpie's compile, if all its private parts that we use are as expected."""
    require_parameters(host._compile_pymc_model_numba, "model pymc_initial_point_fn var_names")
    require_parameters(host._compute_shapes, "model")
    require_parameters(host._rv_dict_to_flat_array_wrapper, "fn names shapes")
    require_parameters(host._prepare_dims_and_coords, "model shape_info")
    fields = dataclasses.fields(host.CompiledPyMCModel)
    required = {field.name for field in fields if field.default is dataclasses.MISSING}
    if changed := (required - _FIELDS) | (_FIELDS - _NEWER_FIELDS - {x.name for x in fields}):
        raise TypeError(f"the fields of CompiledPyMCModel have changed: {sorted(changed)}")
    wrap(host, "_compile_pymc_model_numba", partial(_compile_model, host))


@rare_full_collections()
@reusing()
def _compile_model(host: Any, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    options |= zip(("model", "pymc_initial_point_fn", "var_names"), args, strict=False)
    model, outer = options["model"], current()
    data = data_for_a_run(model) if outer is None else outer.data
    if outer is None:  # the result outlives this call, and a borrowed array may be overwritten
        data = {x: fixed._replace(value=fixed.value.copy()) for x, fixed in data.items()}
    compile_ahead(*nutpie_calls.ROUTINES)
    log_density = model.logp()
    with running(data, open_rows=most_open_rows(outer.iterations if outer else None)):
        plans = _planned(graphs := functions_of(host, log_density, options))
        recipes = list(map(recipe_of, plans or ()))
    if plans is None:
        return original(**options)
    *_, initial_point, shape_info, sizes = graphs
    transforms = model.rvs_to_transforms
    names = [model.rvs_to_values[x].name for x in model.free_RVs if transforms.get(x) is not None]
    # Versions after nutpie 0.16.8 also take the names of the transformed variables.
    count = len(signature(host._prepare_dims_and_coords).parameters)
    dims, coords = host._prepare_dims_and_coords(*(model, shape_info, names)[:count])
    fields = {
        **dict(
            zip(
                ("compiled_logp_func", "compiled_expand_func"),
                nutpie_calls.entry_points(),
                strict=True,
            )
        ),
        **dict(zip(("logp_func", "expand_func"), plans, strict=True)),
        **{"_n_dim": sizes[0], "n_expanded": sizes[1], "initial_point_func": initial_point},
        **{"dims": dims, "_coords": coords, "shape_info": shape_info},
        "_shapes": {name: tuple(shape) for name, _, shape in zip(*shape_info, strict=True)},
        **{"reparameterized_names": names, "shared_var_keys": {}},
    }
    model_class: Any = _native_model(host.CompiledPyMCModel)
    field_names = {field.name for field in dataclasses.fields(model_class)}
    accepted = {name: value for name, value in fields.items() if name in field_names}
    return model_class(**accepted, **_native_fields([*plans.values()]), data=data, recipes=recipes)


def _is_fused(function: Any) -> bool:
    """False if the user has excluded our kernels. Numba then serves the nodes best together."""
    return any(isinstance(node.op, FusedLoops) for node in function.maker.fgraph.apply_nodes)


def _can_run_natively(function: Any) -> bool:
    """False if the user has excluded our linker, or has shared something other than an array."""
    shared = function.get_shared()
    has_arrays = all(isinstance(x.type, DenseTensorType) and dtype_of(x) for x in shared)
    return has_arrays and is_linked_natively(function)


def raising_own_errors(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """nutpie sees only an error code. If it gives up on one, this raises the error behind it."""
    try:
        return original(*args, **options)
    except RuntimeError as failure:
        plans = getattr(args[0] if args else options.get("compiled_model"), "plans", ())
        codes = nutpie_calls.RAISED, nutpie_calls.NOT_EXPANDED
        for plan, code in zip(plans, codes, strict=False):
            if plan.errors and re.search(rf"code\W*{code}\b", str(failure), re.IGNORECASE):
                raise plan.errors.pop() from failure
        raise


def _with_data(compiled: Any, updates: Mapping[str, Any]) -> Any:
    """Rewrites the graphs for the new data. Their machine code is usually in the cache."""
    live = _live_data(compiled.plans)
    data: Data = dict(compiled.data)
    for name, value in updates.items():
        if not (named := [x for x in {**data, **live} if x.name == name]):
            raise KeyError(f"Unknown shared variable: {name}")
        if len(named) > 1:
            raise ValueError(f"Name of shared variable {name} is not unique")
        [x] = named
        if (array := _snapshot(value, x.dtype)).ndim != x.ndim:
            raise ValueError(f"Shared variable {name} must have rank {x.ndim}")
        live[x] = array
        if x in data:
            data[x] = data[x]._replace(value=array)
    # The switch is on, as it was for the first compile.
    with switch.set_to(True), running(data, open_rows=most_open_rows(None)):
        values = {x: fixed.value for x, fixed in data.items()} | live
        sizes, point = (compiled.n_dim, compiled.n_expanded), compiled.initial_point_func(0)
        plans = [_compiled_plan(recipe(), values, sizes, point) for recipe in compiled.recipes]
    return dataclasses.replace(compiled, data=data, **_native_fields(plans))


@cache
def _native_model(base: Any) -> type:
    @dataclasses.dataclass(frozen=True)
    class NativePyMCModel(base):
        plans: Any = dataclasses.field(default=None, repr=False)  # all that `user_data` points to
        data: Any = dataclasses.field(default=None, repr=False)
        recipes: Any = dataclasses.field(default=None, repr=False)

        def with_data(self, **updates: Any) -> Any:
            return _with_data(self, updates)

    return NativePyMCModel

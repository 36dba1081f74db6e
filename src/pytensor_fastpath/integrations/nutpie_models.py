"""Compiles a model for nutpie 0.16 without Numba, if its functions are wholly native."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pytensor_fastpath import switch
from pytensor_fastpath.compiler.frontend.calls import array_type
from pytensor_fastpath.compiler.frontend.graph_programs import GraphProgram
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.ir.kernels import Signature
from pytensor_fastpath.compiler.schedule.lowering import Leniency
from pytensor_fastpath.integrations import nutpie_calls
from pytensor_fastpath.integrations.compiling import recipe_of
from pytensor_fastpath.integrations.runs import Data, current, data_for_a_run, running
from pytensor_fastpath.integrations.wrapping import require_parameters, wrap

# The fields of nutpie's compiled model. nutpie 0.16.8 lacks the newer ones.
_NEWER_FIELDS = {"reparameterized_names", "shared_var_keys"}
_FIELDS = _NEWER_FIELDS | {
    *("compiled_logp_func", "compiled_expand_func", "logp_func", "expand_func", "user_data"),
    *("initial_point_func", "shared_data", "n_expanded", "shape_info", "dims"),
    *("_n_dim", "_shapes", "_coords"),
}
# Functions already made for a model, which nutpie reuses when it falls back to Numba.
_made: ContextVar[Any] = ContextVar("fastpath_nutpie_functions", default=None)


def _snapshot(value: Any, dtype: Any = None) -> Any:
    (copy := np.array(value, dtype, order="C")).flags.writeable = False
    return copy


def _native_fields(functions: Sequence[Any], live: Mapping[Variable, Any]) -> dict[str, Any] | None:
    """The fields of a compiled model that depend on its data. None unless all nodes compile."""
    plans, kept = [], []
    for function in functions:
        fgraph, shared = function.maker.fgraph, function.get_shared()
        if not all(isinstance(getattr(x.container, "data", None), np.ndarray) for x in shared):
            return None
        subgraph = Subgraph.between(fgraph.inputs, [x.astype("float64") for x in fgraph.outputs])
        sides = subgraph.inputs, subgraph.output_types
        signature = Signature(*(tuple(map(array_type, side)) for side in sides))
        point = np.zeros(fgraph.inputs[0].type.shape)
        arguments = [
            point,
            *(live[x] if x in live else _snapshot(x.get_value(borrow=True)) for x in shared),
        ]
        if not (program := GraphProgram(subgraph, signature, Leniency())).prepare(arguments):
            return None
        plans.append(nutpie_calls.plan_of(program, arguments))
        kept.append((program, plans[-1], dict(zip(shared, arguments[1:], strict=True))))
    return {
        "user_data": np.array([plan.ctypes.data for plan in plans], "int64"),
        "kept": kept,
        "shared_data": {x.name: value for *_, arrays in kept for x, value in arrays.items()},
    }


def register(host: ModuleType) -> None:
    """Wraps nutpie's compile, if all its private parts that we use are as expected."""
    require_parameters(host._compile_pymc_model_numba, "model pymc_initial_point_fn var_names")
    arguments = "model *, mode compute_grad join_expanded pymc_initial_point_fn var_names"
    require_parameters(host._make_functions, arguments)
    require_parameters(host._prepare_dims_and_coords, "model shape_info")
    fields = dataclasses.fields(host.CompiledPyMCModel)
    required = {field.name for field in fields if field.default is dataclasses.MISSING}
    if changed := (required - _FIELDS) | (_FIELDS - _NEWER_FIELDS - {x.name for x in fields}):
        raise TypeError(f"the fields of CompiledPyMCModel have changed: {sorted(changed)}")
    wrap(host, "_compile_pymc_model_numba", partial(_compile_model, host))
    wrap(host, "_make_functions", lambda make, *args, **named: _made.get() or make(*args, **named))


def _compile_model(host: Any, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    options |= zip(("model", "pymc_initial_point_fn", "var_names"), args, strict=False)
    model, outer = options["model"], current()
    data = data_for_a_run(model) if outer is None else outer.data
    if outer is None:  # the result outlives this call, and a borrowed array may be overwritten
        data = {x: fixed._replace(value=fixed.value.copy()) for x, fixed in data.items()}
    with running(data):
        parts = _model_functions(host, options)
        # Versions after nutpie 0.16.8 also return the names of the transformed variables.
        length, expanded, *functions, initial_point, shape_info = parts[:6]
        names = parts[6:]
        native, recipes = _native_fields(functions, {}), list(map(recipe_of, functions))
        if native is None and (outer is not None or not data):
            token = _made.set(parts)
            try:
                return original(**options)
            finally:
                _made.reset(token)
    if native is None:  # Outside a run the data must stay live, so that nutpie's `with_data` works.
        return original(**options)
    dims, coords = host._prepare_dims_and_coords(model, shape_info, *names)
    fields = {
        **dict(
            zip(
                ("compiled_logp_func", "compiled_expand_func"),
                nutpie_calls.entry_points(),
                strict=True,
            )
        ),
        **dict(zip(("logp_func", "expand_func"), functions, strict=True)),
        **{"_n_dim": length, "n_expanded": expanded, "initial_point_func": initial_point},
        **{"dims": dims, "_coords": coords, "shape_info": shape_info},
        "_shapes": {name: tuple(shape) for name, _, shape in zip(*shape_info, strict=True)},
        **{"reparameterized_names": next(iter(names), None), "shared_var_keys": {}},
    }
    model_class: Any = _native_model(host.CompiledPyMCModel)
    field_names = {field.name for field in dataclasses.fields(model_class)}
    accepted = {name: value for name, value in fields.items() if name in field_names}
    return model_class(**accepted, **native, data=data, recipes=recipes)


@contextmanager
def naming_errors(model: Any) -> Iterator[None]:
    """nutpie sees only a kernel's error code, so rerun the log-density to raise the real error."""
    try:
        yield
    except RuntimeError as error:
        if f"ErrorCode({nutpie_calls.RAISED})" in str(error):
            model.compile_logp(mode="NUMBA")(model.initial_point(random_seed=0))
        raise


def _model_functions(host: Any, options: Mapping[str, Any]) -> tuple[Any, ...]:
    forwarded = {name: options.get(name) for name in ("pymc_initial_point_fn", "var_names")}
    return host._make_functions(
        options["model"], mode="NUMBA", compute_grad=True, join_expanded=True, **forwarded
    )


def _with_data(compiled: Any, updates: Mapping[str, Any]) -> Any:
    """Rewrites the graphs for the new data. Their machine code is usually in the cache."""
    live = {x: value for *_, arrays in compiled.kept for x, value in arrays.items()}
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
    with switch.set_to(True), running(data):  # on, as it was for the first compile
        values = {x: fixed.value for x, fixed in data.items()} | live
        native = _native_fields([recipe() for recipe in compiled.recipes], values)
    if native is None:
        raise ValueError("the new data's shapes do not fit the model that was compiled")
    return dataclasses.replace(compiled, data=data, **native)


@cache
def _native_model(base: Any) -> type:
    @dataclasses.dataclass(frozen=True)
    class NativePyMCModel(base):
        kept: Any = dataclasses.field(default=None, repr=False)  # all that `user_data` points to
        data: Any = dataclasses.field(default=None, repr=False)
        recipes: Any = dataclasses.field(default=None, repr=False)

        def with_data(self, **updates: Any) -> Any:
            return _with_data(self, updates)

    return NativePyMCModel

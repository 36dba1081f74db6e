"""Keeps nutpie's machine code for other data: its last step of compiling has no cache."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pytensor
from pytensor.graph.basic import Variable

from pytensor_fastpath import switch
from pytensor_fastpath.integrations.compiling import compiled_again
from pytensor_fastpath.integrations.runs import Run, running, shapes_of
from pytensor_fastpath.rewrites.data.fixing import Fixed
from pytensor_fastpath.rewrites.data.packing import is_pool

Data = dict[Variable, Fixed]

# By model: all but the data that its last compile depended on, and the result.
_last: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()


def compiled_for_nutpie(original: Callable[..., Any], model: Any, options: Any, data: Data) -> Any:
    description, (before, earlier) = _description(model, options), _last.get(model, (None, None))
    is_same = (
        description is not None and description == before and data.keys() == earlier.run.data.keys()
    )
    if is_same and (refitted := _refitted(earlier, data)):
        return refitted
    compiled = _compiled(partial(original, **options), _snapshot(model), data)
    # Any other shared variable has the value that it had in the earlier compile.
    if hasattr(compiled, "run") and all(map(is_pool, _shared_values(compiled))):
        _last[model] = description, compiled
    return compiled


def _shared_values(compiled: Any) -> dict[Variable, Any]:
    shared = *compiled.logp_func.get_shared(), *compiled.expand_func.get_shared()
    keys = getattr(compiled, "shared_var_keys", {})  # in nutpie 0.16.8, the names
    return {x: compiled.shared_data[keys.get(x, x.name)] for x in shared}


def _snapshot(model: Any) -> Any:
    """The same variables in containers of its own, which later edits to the model do not reach."""
    snapshot = object.__new__(type(model))
    for name, value in vars(model).items():
        plain = next((kind for kind in (list, dict, set) if isinstance(value, kind)), None)
        if isinstance(value, MethodType) and value.__self__ is model:
            value = MethodType(value.__func__, snapshot)  # or it would keep the model alive
        vars(snapshot)[name] = plain(value) if plain else value
    return snapshot


def _description(model: Any, options: dict[str, Any]) -> Any:
    """None if the options or the model's initial values are not plain enough to compare."""
    settings = [*options.values(), *model.rvs_to_initial_values.values()]
    if not all(x is None or isinstance(x, str | list | tuple) for x in settings):
        return None
    variables = [*model.named_vars.values(), *model.value_vars, *model.rvs_to_transforms.values()]
    labels = {name: values and tuple(values) for name, values in model.coords.items()}
    flags = model.check_bounds, pytensor.config.numba__fastmath
    return repr([*options, *settings, model.named_vars_to_dims]), variables, labels, flags


def _compiled(compile_model: Callable[[Any], Any], model: Any, data: Data) -> Any:
    with running(data) as run:
        compiled = compile_model(model)
    if not run.compiled:
        return compiled
    fields = {x.name: getattr(compiled, x.name) for x in dataclasses.fields(compiled)}
    base: Any = type(compiled)
    return _refittable(base)(**fields, run=run, compile_model=compile_model, model=model)


def _keeps_its_shapes(compiled: Any, data: Data) -> bool:
    """A shape may depend on the data's values, as that of `x[x > 0]` does."""
    from nutpie.compile_pymc import _compute_shapes

    if shapes_of(data) != shapes_of(compiled.run.data):
        return False
    with _set_for_now(data), running({}):
        shapes = _compute_shapes(compiled.model)
    return all(tuple(shapes[name]) == shape for name, shape in compiled._shapes.items())


def _refitted(compiled: Any, data: Data) -> Any:
    """The same machine code with other data, if rewriting for that data gives the same code."""
    if not _keeps_its_shapes(compiled, data):
        return None
    with running(data) as run:
        for function in compiled.run.compiled:
            compiled_again(function)
    before, after = (list(map(machine_code_key, side.compiled)) for side in (compiled.run, run))
    if before != after or None in after:
        return None
    shared = (x for function in run.compiled for x in function.get_shared())
    pools = {x.name: x.get_value(borrow=True) for x in shared if is_pool(x)}
    return dataclasses.replace(compiled, run=Run(data, compiled.run.compiled)).with_values(**pools)


def machine_code_key(function: Any) -> str | None:
    from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key

    return numba_funcify_and_cache_key(function.maker.fgraph)[1]


@contextmanager
def _set_for_now(data: Data) -> Iterator[None]:
    """nutpie reads the trace's shapes from the model."""
    before = {x: x.get_value(borrow=True) for x in data}
    try:
        for x, fixed in data.items():
            x.set_value(fixed.value, borrow=True)
        yield
    finally:
        for x, value in before.items():
            x.set_value(value, borrow=True)


def _updated(data: Data, updates: dict[str, Any]) -> Data:
    new = dict(data)
    for x in (x for x in data if x.name in updates):
        value = np.array(updates[x.name], x.dtype)
        if value.ndim != x.ndim:
            raise ValueError(f"Shared variable {x.name} must have rank {x.ndim}")
        new[x] = data[x]._replace(value=value)
    return new


@cache
def _refittable(base: Any) -> type:
    @dataclass(frozen=True)
    class CompiledPyMCModel(base):
        run: Any = field(default=None, repr=False)
        compile_model: Any = field(default=None, repr=False)
        model: Any = field(default=None, repr=False)

        with_values = base.with_data

        def with_data(self, **updates: Any) -> Any:
            data = _updated(self.run.data, updates)
            # A function that fixed nothing reads the data as it does any shared variable.
            shared = _shared_values(self)
            fixed = {x.name for x in data if x not in shared}
            live = {x.name: value for x, value in shared.items() if x.name and not is_pool(x)}
            live |= {name: value for name, value in updates.items() if name not in fixed}
            with switch.set_to(True):  # as it was for the first compile
                if (new := _refitted(self, data)) is None:
                    with _set_for_now(data):
                        new = _compiled(self.compile_model, self.model, data)
            new = dataclasses.replace(new, _transform_adapt_args=self._transform_adapt_args)
            return base.with_data(new, **live)

    return CompiledPyMCModel

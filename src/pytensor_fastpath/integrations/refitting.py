"""Lets a model that nutpie has compiled with its data fixed take other data."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import MethodType
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pytensor_fastpath import switch
from pytensor_fastpath.integrations.runs import running
from pytensor_fastpath.rewrites.data.fixing import Fixed

Data = dict[Variable, Fixed]


def compiled_for_nutpie(original: Callable[..., Any], model: Any, options: Any, data: Data) -> Any:
    return _compiled(partial(original, **options), _snapshot(model), data)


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


def _compiled(compile_model: Callable[[Any], Any], model: Any, data: Data) -> Any:
    with running(data) as run:
        compiled = compile_model(model)
    if not run.compiled:
        return compiled
    fields = {x.name: getattr(compiled, x.name) for x in dataclasses.fields(compiled)}
    base: Any = type(compiled)
    return _refittable(base)(**fields, run=run, compile_model=compile_model, model=model)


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

        def with_data(self, **updates: Any) -> Any:
            data = _updated(self.run.data, updates)
            # A function that fixed nothing reads the data as it does any shared variable.
            shared = _shared_values(self)
            fixed = {x.name for x in data if x not in shared}
            live = {x.name: value for x, value in shared.items() if x.name}
            live |= {name: value for name, value in updates.items() if name not in fixed}
            with switch.set_to(True), _set_for_now(data):  # on, as it was for the first compile
                new = _compiled(self.compile_model, self.model, data)
            new = dataclasses.replace(new, _transform_adapt_args=self._transform_adapt_args)
            return base.with_data(new, **live)

    return CompiledPyMCModel

"""Stands in for the modules that older pickles name, and finds each class by its name alone."""

import sys
from types import ModuleType

from pytensor_fastpath.stored import pools, programs  # noqa: F401 (for `_current_class` to find)

_PACKAGE = "pytensor_fastpath"
_FORMER_MODULES = (
    *("cumulative.ops", "data.ops", "fusion.ops", "fusion.program", "gaussian.ops", "joins.ops"),
    *("loops.ops", "pairwise.factored", "pairwise.holding", "pairwise.ops", "passes"),
    *("primitives.labels.ops", "primitives.relations.ops", "primitives.running_sum"),
    *("products.ops", "relations.ops", "rewriting.passes", "strides.ops"),
)
_RENAMED = {
    "Recurrence": "LinearRecurrence",
    "Substitute": "TriangularSolve",
    "FusedLoops": "FusedInstructions",
}


def _current_class(name: str) -> type:
    if name.startswith("__"):  # `inspect.stack` asks every module for its `__file__`, many times
        raise AttributeError(name)
    for path, module in list(sys.modules.items()):
        cls = vars(module).get(_RENAMED.get(name, name)) if path.startswith(_PACKAGE) else None
        if isinstance(cls, type) and cls.__module__ == path:
            return cls
    raise AttributeError(name)


def install() -> None:
    """Registers each former module and its parents, which `pickle` imports too."""
    for path in _FORMER_MODULES:
        while path:
            module = sys.modules[f"{_PACKAGE}.{path}"] = ModuleType(f"{_PACKAGE}.{path}")
            vars(module)["__getattr__"] = _current_class
            path = path.rpartition(".")[0]

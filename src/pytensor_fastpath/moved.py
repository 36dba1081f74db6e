"""Where the classes now live that older releases' pickles name by another module."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

MOVED = {
    "cumulative.ops": ("primitives.running_sum", "RunningSum"),
    "passes": ("rewriting.passes", "_ForcingTag"),
    "products.ops": ("primitives.labels.ops", "Gather", "ScatterAdd", "WrapLabels"),
    "relations.ops": ("primitives.relations.ops", "RelationCount", "RelationProduct"),
}


def _module(name: str) -> ModuleType:
    """The module, or an empty one in its place. `pickle` imports its parents too."""
    is_in_package = hasattr(_module(name.rpartition(".")[0]), "__path__") if "." in name else True
    if name not in sys.modules and not (is_in_package and find_spec(name)):
        sys.modules[name] = ModuleType(name)
    return import_module(name)


def install() -> None:
    for old, (new, *names) in MOVED.items():
        source = import_module(f"{__package__}.{new}")
        for name in names:
            setattr(_module(f"{__package__}.{old}"), name, getattr(source, name))

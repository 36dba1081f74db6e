"""Spares the import of nutpie those of ArviZ and Numba, which take as long as a small model's fit.

nutpie uses two functions that ArviZ has from `arviz_base`, and needs Numba only for its own
compile. Just two of nutpie's modules see the stand-ins. They are never in `sys.modules`.
"""

import builtins
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from pytensor_fastpath import support, switch

_MODULES = ("nutpie.sample", "nutpie.compile_pymc")
_ACCESSORS = {
    "azstats": ("DataTree", "Dataset", "DataArray"),
    "linalg": ("DataArray",),
    "einops": ("DataArray",),
}


class _Arviz:
    def __getattr__(self, name: str) -> Any:
        is_basic = name in ("from_dict", "dict_to_dataset") and "arviz" not in sys.modules
        return getattr(import_module("arviz_base" if is_basic else "arviz"), name)


class _ArvizAccessor(NamedTuple):
    """Stands on an xarray class until ArviZ's import puts the accessor of this name there."""

    data_class: type
    name: str

    def __get__(self, data: Any, owner: type) -> Any:
        if data is None:  # so xarray does not warn that ArviZ overrides an attribute
            raise AttributeError(self.name)
        delattr(self.data_class, self.name)
        import_module("arviz")
        return getattr(data, self.name)


def _defer_arviz() -> _Arviz:
    """A program may use ArviZ's accessors without importing it, since nutpie would have."""
    xarray = import_module("xarray")
    for name, classes in _ACCESSORS.items():
        for data_class in (getattr(xarray, x) for x in classes):
            if name not in vars(data_class):
                setattr(data_class, name, _ArvizAccessor(data_class, name))
    return _Arviz()


class _Intrinsic(NamedTuple):
    """A function that Numba's `intrinsic` has yet to decorate."""

    function: Callable[..., Any]


def _has_arviz_base() -> bool:
    try:
        return version("arviz").startswith("1.") and find_spec("arviz_base") is not None
    except PackageNotFoundError:
        return False


def _import(
    module: ModuleType,
    name: str,
    scope: Any = None,
    local: Any = None,
    names: Any = (),
    level: int = 0,
) -> Any:
    is_avoidable = local is vars(module) and name not in sys.modules
    if is_avoidable and name == "arviz" and not names and _has_arviz_base():
        return _defer_arviz()
    if is_avoidable and name == "numba.extending" and names == ("intrinsic",):
        return SimpleNamespace(intrinsic=_Intrinsic)
    if name == "numba":  # each of nutpie's functions that compile starts with this import
        for key, value in list(vars(module).items()):
            if isinstance(value, _Intrinsic):
                setattr(module, key, import_module("numba.extending").intrinsic(value.function))
    return builtins.__import__(name, scope, local, names, level)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(_import, module)}
        super().exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _MODULES or not switch.is_enabled() or support.untested("nutpie"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def register(_: ModuleType) -> None:
    finders: list[Any] = sys.meta_path
    finders.insert(finders.index(PathFinder), _Finder())

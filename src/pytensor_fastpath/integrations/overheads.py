"""Removes three overheads of PyTensor's graphs, which together take a fifth of a model's start.

None of them decides a result: the graphs and the order of the rewrites are stock's.
"""

import abc
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from types import ModuleType
from typing import Any

from pytensor.graph import utils

from pytensor_fastpath.integrations.wrapping import require_parameters
from pytensor_fastpath.scopes import set_within

_CHECKS = ("__instancecheck__", "__subclasscheck__")
_skips_tracebacks: ContextVar[bool] = ContextVar("fastpath_skips_tracebacks", default=False)


def _has_virtual_subclasses(cls: type) -> bool:
    has_hook = any("__subclasshook__" in vars(base) for base in cls.__mro__[:-1])
    return has_hook or bool(abc._get_dump(cls)[0])  # type: ignore[attr-defined]


def _use_plain_checks(metaclass: Any) -> None:
    """Ops, types and variables are abstract classes, for which `isinstance` is slow.

    Only a virtual subclass needs those checks, so they come back once any class has one.
    """
    classes = [utils.MetaObject]
    for cls in classes:
        classes += cls.__subclasses__()
    if any(map(_has_virtual_subclasses, classes)):
        return

    def watched(name: str) -> Callable[..., Any]:
        def method(cls: Any, *args: Any, **options: Any) -> Any:
            result = getattr(super(metaclass, cls), name)(*args, **options)
            if _has_virtual_subclasses(cls):
                for check in _CHECKS:
                    setattr(metaclass, check, getattr(abc.ABCMeta, check))
            return result

        return method

    metaclass.register, metaclass.__init__ = watched("register"), watched("__init__")
    for check in _CHECKS:
        setattr(metaclass, check, getattr(type, check))


def _bases(compose: Callable[..., Any], cls: type, tracked: Collection[type]) -> Any:
    """Each rewriter sorts an Op's virtual bases among its real ones, although few Ops have any."""
    real = set(cls.__mro__)
    has_virtual = any(x not in real and issubclass(cls, x) for x in tracked)
    return compose(cls, tracked) if has_virtual else cls.__mro__


@contextmanager
def without_tracebacks() -> Iterator[None]:
    """New variables note no traceback. In a rewrite, that would show only the call to compile."""
    with set_within(_skips_tracebacks, True):
        yield


def register(rewriting: ModuleType) -> None:
    require_parameters(extract := utils.simple_extract_stack, "f limit")
    require_parameters(compose := rewriting._compose_mro, "cls types")
    if vars(utils.MetaType).keys() & {*_CHECKS, "register", "__init__"}:
        raise TypeError("PyTensor's metaclass has changed")

    @wraps(extract)
    def extracted(f: Any = None, *args: Any, **options: Any) -> Any:
        return [] if _skips_tracebacks.get() else extract(f or sys._getframe(1), *args, **options)

    utils.simple_extract_stack = extracted
    vars(rewriting)["_compose_mro"] = partial(_bases, compose)
    _use_plain_checks(utils.MetaType)

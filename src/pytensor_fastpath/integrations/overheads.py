"""Removes three overheads of PyTensor's graphs, which together take a fifth of a model's start.

None of them decides a result: the graphs and the order of the rewrites are stock's.
"""

import abc
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from types import ModuleType
from typing import Any

from pytensor.graph import utils

from pytensor_fastpath import switch
from pytensor_fastpath.integrations.wrapping import require_parameters
from pytensor_fastpath.scopes import set_within

_CHECKS = ("__instancecheck__", "__subclasscheck__")
# A class can gain virtual subclasses in these. An unpickled one gets its hook by assignment.
_WATCHED = ("register", "__init__", "__setattr__")
_skips_tracebacks: ContextVar[bool] = ContextVar("fastpath_skips_tracebacks", default=False)


def _needs_full_checks(cls: Any) -> bool:
    """Whether a hook, a registered class or another metaclass has a say in `isinstance`."""
    usual = utils.MetaType.__mro__  # plain checks would hide a metaclass in between
    return (
        type(cls).__mro__[-len(usual) :] != usual
        or any("__subclasshook__" in vars(base) for base in cls.__mro__[:-1])
        or bool(abc._get_dump(cls)[0])  # type: ignore[attr-defined]
    )


def _use_plain_checks(metaclass: Any) -> None:
    """Ops, types and variables are abstract classes, for which `isinstance` is slow.

    The full checks come back while the switch is off, and for good once any class needs them.
    """
    classes = [utils.MetaObject]
    for cls in classes:
        classes += cls.__subclasses__()
    if are_needed := any(map(_needs_full_checks, classes)):
        return

    def choose_checks() -> None:
        for check in _CHECKS:
            if switch.is_enabled() and not are_needed:
                setattr(metaclass, check, getattr(type, check))
            else:
                with suppress(AttributeError):
                    delattr(metaclass, check)

    def watched(name: str) -> Callable[..., Any]:
        def method(cls: Any, /, *args: Any, **options: Any) -> Any:
            nonlocal are_needed
            result = getattr(super(metaclass, cls), name)(*args, **options)
            is_built = "_abc_impl" in vars(cls)  # until then it shows the registry of a base
            if is_built and not are_needed and _needs_full_checks(cls):
                are_needed = True
                choose_checks()
            return result

        return method

    for name in _WATCHED:
        setattr(metaclass, name, watched(name))
    switch.on_change(choose_checks)
    choose_checks()


def _bases(compose: Callable[..., Any], cls: type, tracked: Collection[type]) -> Any:
    """Each rewriter sorts an Op's virtual bases among its real ones, although few Ops have any."""
    real = set(cls.__mro__)
    if switch.is_enabled() and not any(x not in real and issubclass(cls, x) for x in tracked):
        return cls.__mro__
    return compose(cls, tracked)


@contextmanager
def without_tracebacks() -> Iterator[None]:
    """New variables note no traceback. In a rewrite, that would show only the call to compile."""
    with set_within(_skips_tracebacks, True):
        yield


def register(rewriting: ModuleType) -> None:
    require_parameters(extract := utils.simple_extract_stack, "f limit")
    require_parameters(compose := rewriting._compose_mro, "cls types")
    if vars(utils.MetaType).keys() & {*_CHECKS, *_WATCHED}:
        raise TypeError("PyTensor's metaclass has changed")

    @wraps(extract)
    def extracted(f: Any = None, *args: Any, **options: Any) -> Any:
        return [] if _skips_tracebacks.get() else extract(f or sys._getframe(1), *args, **options)

    utils.simple_extract_stack = extracted
    vars(rewriting)["_compose_mro"] = partial(_bases, compose)
    _use_plain_checks(utils.MetaType)

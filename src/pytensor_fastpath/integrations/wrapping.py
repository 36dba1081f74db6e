"""Puts a hook in the place of a host's function, so that callers cannot tell the difference."""

import sys
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from inspect import signature
from types import FrameType, FunctionType, ModuleType
from typing import Any

from pytensor_fastpath import switch

_CALL = (lambda function, /, *args, **kwargs: function(*args, **kwargs)).__code__


def _called_from(caller: FrameType, function: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `function` from a frame that mimics the caller's, so that warnings name that line."""
    code = _CALL.replace(
        co_name="<fastpath hook>",
        co_filename=caller.f_code.co_filename,
        co_firstlineno=caller.f_lineno,
    )
    # Only the globals that `warnings` reads, lest a stored wrapper keep the caller's objects alive.
    names = {
        "__name__": caller.f_globals.get("__name__", ""),
        "__warningregistry__": caller.f_globals.setdefault("__warningregistry__", {}),
    }
    return update_wrapper(partial(FunctionType(code, names), function), function)


def require_parameters(function: Callable[..., Any], names: str) -> None:
    """Raises unless the parameters start with the names before `*,` and include those after it."""
    leading, _, anywhere = (part.split() for part in names.partition("*,"))
    parameters = list(signature(function).parameters)
    if parameters[: len(leading)] != leading or not set(anywhere) <= set(parameters):
        raise TypeError(f"the parameters of {function.__name__} have changed")


def wrap(module: ModuleType, name: str, hook: Callable[..., Any]) -> None:
    """Replaces a function by `hook(original, *args)`, which is skipped while the switch is off."""
    original = getattr(module, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = _called_from(sys._getframe(1), original)
        return hook(call, *args, **kwargs) if switch.is_enabled() else call(*args, **kwargs)

    for key, other in list(sys.modules.items()):
        is_host = key.split(".")[0] in ("pymc", "nutpie", "__main__")
        if is_host and vars(other).get(name) is original:
            setattr(other, name, wrapper)

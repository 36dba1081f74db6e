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
    """A warning names the line a fixed number of frames up, so that frame must be the caller's."""
    code = _CALL.replace(
        co_name="<fastpath hook>",
        co_filename=caller.f_code.co_filename,
        co_firstlineno=caller.f_lineno,
    )
    # Just what `warnings` reads, as the result may be kept and must not keep the caller's objects.
    names = {
        "__name__": caller.f_globals.get("__name__", ""),
        "__warningregistry__": caller.f_globals.setdefault("__warningregistry__", {}),
    }
    return update_wrapper(partial(FunctionType(code, names), function), function)


def require_parameters(function: Callable[..., Any], names: str) -> None:
    """Its parameters must begin with those before a `*,`, and include those after it."""
    leading, _, anywhere = (part.split() for part in names.partition("*,"))
    parameters = list(signature(function).parameters)
    if parameters[: len(leading)] != leading or not set(anywhere) <= set(parameters):
        raise TypeError(f"the parameters of {function.__name__} have changed")


def wrap(module: ModuleType, name: str, hook: Callable[..., Any]) -> None:
    """The hook gets the original and the arguments. While the switch is off, it is passed by."""
    original = getattr(module, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = _called_from(sys._getframe(1), original)
        return hook(call, *args, **kwargs) if switch.is_enabled() else call(*args, **kwargs)

    for key, other in list(sys.modules.items()):
        is_host = key.split(".")[0] in ("pymc", "nutpie", "__main__")
        if is_host and vars(other).get(name) is original:
            setattr(other, name, wrapper)

"""Makes a function that holds a run's data follow later data, if anyone has kept it."""

import copyreg
from collections.abc import Callable
from typing import Any

import numpy as np

from pytensor_fastpath import compat


class _Expired(compat.Function):
    """A function whose `vm` is a callable that recompiles it. Its next use triggers that."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return compat.Function
        object.__setattr__(self, "__class__", compat.Function)
        try:
            _renew(self)
        except BaseException:
            self.__class__ = _Expired
            raise
        if name == "__reduce_ex__":  # `pickle` has already missed this class in its dispatch table
            return lambda protocol: copyreg.dispatch_table[compat.Function](self)
        return getattr(self, name)


def _renew(function: Any) -> None:
    """Recompiles the function in place, and restores the generators, which compiling reseeds."""
    cells = (x.container.storage for x in function.get_shared())
    generators = [(cell, cell[0]) for cell in cells if isinstance(cell[0], np.random.Generator)]
    new = function.vm()
    for cell, generator in generators:
        cell[0] = generator
    for name in {*getattr(new, "__slots__", ()), *getattr(new, "__dict__", ())} - {"trust_input"}:
        setattr(function, name, getattr(new, name))


def expire(function: Any, compile_again: Callable[[], Any]) -> None:
    function.vm, function.__class__ = compile_again, _Expired

"""Makes a function that holds a run's data follow later data, if anyone has kept it."""

import copyreg
from collections.abc import Callable
from typing import Any

import numpy as np

from pytensor_fastpath import compat


class _Expired(compat.Function):
    """At its next use it becomes the function that its `vm` compiles."""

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
        if name == "__reduce_ex__":  # `pickle` has already looked for a way by the class
            return lambda protocol: copyreg.dispatch_table[compat.Function](self)
        return getattr(self, name)


def _renew(function: Any) -> None:
    """Compiling reseeds the generators, so they are put back."""
    cells = (x.container.storage for x in function.get_shared())
    generators = [(cell, cell[0]) for cell in cells if isinstance(cell[0], np.random.Generator)]
    new = function.vm()
    for cell, generator in generators:
        cell[0] = generator
    for name in {*getattr(new, "__slots__", ()), *getattr(new, "__dict__", ())} - {"trust_input"}:
        setattr(function, name, getattr(new, name))


def expire(function: Any, compile_again: Callable[[], Any]) -> None:
    function.vm, function.__class__ = compile_again, _Expired

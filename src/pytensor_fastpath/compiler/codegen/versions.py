"""Finds or compiles the version of a kernel that a call needs, when the first one declines it."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pytensor_fastpath.compiler.ir.statements import Declining, Version

# Beyond this many layouts, a kernel copies its arguments.
_MOST_LAYOUTS = 8


class StrideWord(NamedTuple):
    """Where a call states a stride that the kernel takes to be fixed."""

    place: int
    argument: int
    axis: int
    itemsize: int


class Versions:
    """The list that `fastpath_dispatch` in runtime.ll walks. It calls this object on a miss.

    The head holds the first node and this object. A node holds the next one, the status that it
    answers, the entry point, and a count of pairs: the place of a word, and its required value.
    """

    def __init__(
        self,
        head: int,
        strides: Sequence[StrideWord],
        order_word: int,
        address_of: Callable[[Version], int],
    ) -> None:
        self.strides, self.order_word, self.address_of = strides, order_word, address_of
        self.nodes: list[Any] = [(ctypes.c_int64 * 2).from_address(head)]
        self.nodes[0][1] = id(self)
        self.lock = threading.Lock()

    def __call__(self, call: int) -> None:
        status, words = (ctypes.c_int64 * 2).from_address(call)

        def word(place: int) -> int:
            return ctypes.c_int64.from_address(words + 8 * place).value

        places = [*(x.place for x in self.strides), self.order_word]
        if status == Declining.BAD_INDEX:
            version, places = Version(tracks_bad_indices=True), []
        elif len(self.nodes) > _MOST_LAYOUTS:
            version, places = Version(), []
        elif any(word(x.place) % x.itemsize for x in self.strides):
            version = Version()
        else:
            strides = tuple((x.argument, x.axis, word(x.place) // x.itemsize) for x in self.strides)
            version = Version(strides, may_reorder_results=bool(word(self.order_word)))
        pairs = [n for place in places for n in (place, word(place))]
        fields = [0, status, self.address_of(version), len(places), *pairs]
        node = (ctypes.c_int64 * len(fields))(*fields)
        # Other threads may be walking the list, so a node is linked once it is whole.
        with self.lock:
            self.nodes.append(node)
            self.nodes[-2][0] = ctypes.addressof(node)

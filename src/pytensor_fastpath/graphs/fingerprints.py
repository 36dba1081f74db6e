"""Describes a graph by all that decides what it computes, or declines to.

Only the Ops of PyTensor, PyMC and this package are described. Any other may read state that no key
can hold, such as a global, when it is folded or differentiated.
"""

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum
from hashlib import sha256
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import toposort
from pytensor.graph.type import Type
from pytensor.scalar import ScalarOp

_PACKAGES = {"builtins", "numpy", "pymc", "pytensor", "pytensor_fastpath"}
_ATOMS = (type(None), bool, int, float, complex, str, np.generic, np.dtype)
# Hashing and copying this much adds some hundredths of a second to a first fit.
_MOST_BYTES = 2**22


class UndescribableError(Exception):
    """The graph holds something whose behaviour its description would not decide."""


def _known(cls: type) -> type:
    """A class that is made at run time, as for a `CustomDist`, is not its module's attribute."""
    is_attribute = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
    if not is_attribute or cls.__module__.partition(".")[0] not in _PACKAGES:
        raise UndescribableError(cls)
    return cls


def plain_entries(attributes: Mapping[str, Any]) -> Hashable:
    """The public numbers and strings. The other attributes of a tag or an Op are caches."""
    entries = ((k, x) for k, x in attributes.items() if x is not None and not k.startswith("_"))
    return frozenset((name, repr(x)) for name, x in entries if isinstance(x, _ATOMS))


def _digest(array: Any) -> Hashable:
    return array.dtype, array.shape, array.strides, sha256(array.tobytes()).digest()


class Fingerprints:
    """Equal descriptions mean equal behaviour, while the arrays behind them are unchanged."""

    def __init__(self) -> None:
        self.arrays: list[tuple[Any, Hashable]] = []
        self.bytes = 0
        self._ops: dict[int, tuple[Op, Hashable]] = {}

    def of(self, x: Any) -> Hashable:
        if isinstance(x, _ATOMS):
            return repr(x)  # which tells 1 from 1.0 and True, and 0.0 from -0.0
        if isinstance(x, Op):
            if id(x) not in self._ops:
                self._ops[id(x)] = x, self._of_op(x)
            return self._ops[id(x)][1]
        if type(x) is np.ndarray and not x.dtype.hasobject:
            self.bytes += x.nbytes
            if self.bytes > _MOST_BYTES:
                raise UndescribableError("the arrays are too large")
            self.arrays.append((x, digest := _digest(x)))
            return digest
        if isinstance(x, Type | Enum):
            return _known(type(x)), x
        if isinstance(x, type):
            return _known(x)
        if isinstance(x, slice):
            return slice, self.of((x.start, x.stop, x.step))
        if isinstance(x, tuple | list):
            return tuple(map(self.of, x))
        if isinstance(x, Mapping):
            return dict, self.of(list(x.items()))
        raise UndescribableError(type(x))

    def _of_op(self, op: Any) -> Hashable:
        kind, attributes = _known(type(op)), vars(op)
        if isinstance(op, HasInnerGraph):
            has_own_gradient = any(x for name, x in attributes.items() if "overrides" in name)
            if has_own_gradient or kind.__eq__ is object.__eq__:
                raise UndescribableError(op)
            graph = op.fgraph
            return op, plain_entries(attributes), self.of_graph(graph.inputs, graph.outputs)[0]
        if isinstance(op, ScalarOp):
            return op, plain_entries(attributes)
        if (names := getattr(op, "__props__", None)) is None:
            return kind, self.of({name: x for name, x in attributes.items() if name != "remarks"})
        return kind, self.of([getattr(op, name) for name in names]), plain_entries(attributes)

    def of_graph(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable]
    ) -> tuple[tuple[Hashable, ...], list[Variable]]:
        """The description, and the roots that are no constants: `inputs`, and then any others."""
        numbers: dict[Variable, int] = {}
        entries: list[Hashable] = []
        roots = list(inputs)

        def enter(variables: Iterable[Variable]) -> None:
            for x in variables:
                numbers[x] = len(entries)
                data = self.of(x.data) if isinstance(x, Constant) else isinstance(x, SharedVariable)
                # A matrix's tags may state assumptions. Other constants' only cache facts.
                has_caches = isinstance(x, Constant) and np.ndim(x.data) < 2
                tags = None if has_caches else plain_entries(vars(x.tag))
                entries.append((self.of(x.type), x.name, tags, data))

        def numbered(variables: Sequence[Variable]) -> tuple[int, ...]:
            enter(new := [x for x in dict.fromkeys(variables) if x not in numbers])
            roots.extend(x for x in new if not isinstance(x, Constant))
            return tuple(numbers[x] for x in variables)

        enter(inputs)
        for node in toposort(outputs, blockers=inputs):
            entries.append((self.of(node.op), numbered(node.inputs)))
            enter(node.outputs)
        results = numbered(outputs)
        return (*entries, results), roots


def are_unchanged(arrays: Iterable[tuple[Any, Hashable]]) -> bool:
    return all(_digest(array) == digest for array, digest in arrays)

"""Keeps the graphs that rewriting gave, so that a later fit of the same structure needs none.

The key holds the whole graph with its constants, the mode, PyTensor's flags and the registered
rewrites. It lacks only the values of shared variables, so a result is not kept if any was read.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from functools import wraps
from threading import Lock
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pytensor
from pytensor.compile.mode import Mode, optdb
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.destroyhandler import DestroyHandler
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.rewriting.db import RewriteDatabase, RewriteDatabaseQuery
from pytensor.graph.traversal import ancestors, toposort
from pytensor.link.basic import JITLinker

from pytensor_fastpath import compat, switch
from pytensor_fastpath.graphs.fingerprints import (
    Fingerprints,
    UndescribableError,
    are_unchanged,
    plain_entries,
)
from pytensor_fastpath.graphs.patterns import core_op_of
from pytensor_fastpath.graphs.retention import total_held
from pytensor_fastpath.integrations.overheads import without_tracebacks
from pytensor_fastpath.integrations.wrapping import require_parameters
from pytensor_fastpath.rewrites.data.fixing import own_data
from pytensor_fastpath.rewrites.data.open_rows import compute_derived
from pytensor_fastpath.rewrites.framework import remarks
from pytensor_fastpath.scopes import set_within

# The cache holds about this much. A node with its part of a key counts as `_NODE_BYTES`.
_MOST_BYTES, _NODE_BYTES = 2**26, 2**11


class _Kept(NamedTuple):
    roots: list[Variable]  # stand-ins, so that no shared variable is kept alive
    outputs: list[Variable]
    notes: Any
    arrays: list[Any]  # those that the key was made from, and that may since have been overwritten
    bytes: int


_kept: OrderedDict[Hashable, _Kept] = OrderedDict()
_lock = Lock()
_is_wanted: ContextVar[bool] = ContextVar("fastpath_reuses", default=False)
# While a graph is rewritten for the cache, the shared variables that have been read.
_reads: ContextVar[list[Any] | None] = ContextVar("fastpath_reads", default=None)


def clear() -> None:
    with _lock:
        _kept.clear()


@contextmanager
def reusing() -> Iterator[None]:
    """The functions that are compiled in this block use the cache."""
    with set_within(_is_wanted, True):
        yield


def is_keeping() -> bool:
    """Whether a graph is being rewritten for the cache."""
    return _reads.get() is not None


def _described_mode(mode: Any) -> Any:
    if isinstance(mode, str):
        return mode
    query, linker = mode.provided_optimizer, mode.linker
    is_native = not isinstance(linker, JITLinker) or "numba" in linker.required_rewrites
    is_plain = type(mode) is Mode and mode.optdb is optdb and type(query) is RewriteDatabaseQuery
    if not (is_native and is_plain) or query.subquery or query.extra_rewrites:
        raise UndescribableError(mode)
    tags = tuple(map(frozenset, (query.include, query.exclude, query.require)))
    return tags, query.position_cutoff, type(linker), plain_entries(vars(linker))


def _settings() -> Hashable:
    """A flag whose default is computed may take a compile to read, so that is not asked for."""
    config = pytensor.config
    flags = {
        name: getattr(flag, "val", None) if callable(flag.default) else getattr(config, name)
        for name, flag in config._config_var_dict.items()
    }
    databases = [optdb]
    for database in databases:
        members = (x for name in database._names for x in database.__db__.get(name, ()))
        databases += (x for x in members if isinstance(x, RewriteDatabase))
    rewrites = tuple(sum(map(len, x.__db__.values())) for x in databases)
    return plain_entries(flags), _described_mode(config.mode), rewrites


def _copied(
    outputs: Sequence[Variable], old: Sequence[Variable], new: Sequence[Variable]
) -> list[Variable]:
    """The same graph on new roots. No node is made anew, which could change its Op or types."""
    copies = dict(zip(old, new, strict=True))
    for node in toposort(outputs, blockers=old):
        twin = node.clone()
        twin.inputs = [copies.get(x, x) for x in node.inputs]
        copies.update(zip(node.outputs, twin.outputs, strict=True))
    return [copies.get(x, x) for x in outputs]


def _on_own_arrays(outputs: Sequence[Variable], roots: Sequence[Variable]) -> list[Variable]:
    """A constant may share memory with the user's array, and a kept graph serves other models."""
    arrays = {x: y for x in ancestors(outputs, roots) if (y := own_data(x)) is not None}
    return _copied(outputs, [*roots, *arrays], [*roots, *arrays.values()])


def _drop_variables_from_tags(outputs: Sequence[Variable]) -> None:
    """PyMC tags a variable with its observations, which would keep them alive."""
    for x in (x for node in toposort(outputs) for x in node.outputs):
        for name in [name for name, y in vars(x.tag).items() if isinstance(y, Variable)]:
            delattr(x.tag, name)


def _has_own_function(x: Variable) -> bool:
    """A scan that no kernel holds keeps a function, whose storage two threads must not share."""
    return isinstance(core_op_of(x), HasInnerGraph)


def _keep(key: Hashable, entry: _Kept) -> None:
    with _lock:
        if entry.bytes <= _MOST_BYTES // 2:
            _kept[key] = entry
        while sum(x.bytes for x in _kept.values()) > _MOST_BYTES:
            _kept.popitem(last=False)


def _found(key: Hashable) -> _Kept | None:
    with _lock:
        if (entry := _kept.pop(key, None)) is None or not are_unchanged(entry.arrays):
            return None
        return _kept.setdefault(key, entry)


Rewrite = Callable[[list[Variable]], tuple[Sequence[Variable], Any]]


def reused(
    rewrite: Rewrite,
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    *options: Any,
    is_final: bool = False,
) -> tuple[Sequence[Variable], Any]:
    """`rewrite(outputs)`, which gives new outputs and notes, or what it gave for an equal graph.

    The options must tell this rewrite from any other. A final graph is linked as it is.
    """
    if is_keeping() or remarks.is_collecting() or not _watches_reads():
        return rewrite(list(outputs))
    prints = Fingerprints()
    try:
        graph, roots = prints.of_graph(inputs, outputs)
        plain = tuple(_described_mode(x) if isinstance(x, Mode) else prints.of(x) for x in options)
        entry = _found((graph, plain, _settings()))
    except Exception:  # as well as an `UndescribableError`, an Op may fail to hash or compare
        return rewrite(list(outputs))
    if entry is not None:
        return _copied(entry.outputs, entry.roots, roots), entry.notes
    token, held = _reads.set(reads := list[Any]()), total_held()
    try:
        results, notes = rewrite(_on_own_arrays(outputs, roots))
    finally:
        _reads.reset(token)
    variables, known = list(ancestors(results, roots)), set(roots)
    others = [x for x in variables if x.owner is None and x not in known]
    is_shareable = not (is_final and any(map(_has_own_function, variables)))
    if is_shareable and not reads and all(isinstance(x, Constant) for x in others):
        size = 2 * prints.bytes + total_held() - held + _NODE_BYTES * (len(variables) + len(graph))
        size += sum(x.data.nbytes for x in others if isinstance(x.data, np.ndarray))
        stand_ins = [x.type() for x in roots]
        entry = _Kept(stand_ins, _copied(results, roots, stand_ins), notes, prints.arrays, size)
        _drop_variables_from_tags(entry.outputs)
        _keep((graph, plain, _settings()), entry)  # anew, as rewriting may import more rewrites
    return results, notes


def _set_outputs(fgraph: FunctionGraph, outputs: Sequence[Variable]) -> None:
    for n, x in enumerate(outputs):
        if x is not fgraph.outputs[n]:
            fgraph.change_node_input(*fgraph.get_output_client(n), x, "fastpath_reuse", check=False)


def _prepare(
    original: Callable[..., None], inputs: Any, outputs: Any, updates: Any, *rest: Any
) -> None:
    fgraph, mode, _ = rest
    has_run = False

    def rewrite(graph: list[Variable]) -> tuple[list[Variable], Any]:
        nonlocal has_run
        has_run = True
        _set_outputs(fgraph, graph)
        original(inputs, outputs, updates, *rest)
        return fgraph.outputs, (hasattr(fgraph, "destroy_handler"), remarks.BY_GRAPH.get(fgraph))

    specs = [(x.mutable, x.borrow) for x in inputs], [x.borrow for x in (*outputs, *updates)]
    options = mode, specs, fgraph.update_mapping
    results, (destroys, record) = reused(
        rewrite, fgraph.inputs, fgraph.outputs, *options, is_final=True
    )
    if not has_run:
        _set_outputs(fgraph, results)
        if destroys:
            fgraph.attach_feature(DestroyHandler())  # it puts readers before what overwrites
        if record is not None:
            remarks.BY_GRAPH[fgraph] = copy(record)


def _watches_reads() -> bool:
    return hasattr(SharedVariable.get_value, "fastpath_watches")


def register(_: ModuleType) -> None:
    prepare, get_value = compat.FunctionMaker.prepare_fgraph, SharedVariable.get_value
    require_parameters(prepare, "inputs outputs additional_outputs fgraph mode profile")
    _settings()  # raises if the flags or the databases have changed

    @wraps(prepare)
    def prepare_fgraph(
        inputs: Any, outputs: Any, additional_outputs: Any, fgraph: Any, mode: Any, profile: Any
    ) -> None:
        arguments = inputs, outputs, additional_outputs, fgraph, mode, profile
        if (reads := _reads.get()) is not None:
            reads += (x for x in inputs if x.implicit)  # as when a rule evaluates a variable
        is_plain = not (
            profile or hasattr(fgraph, "destroy_handler") or compat.is_inner_graph(fgraph)
        )
        if _is_wanted.get() and switch.is_enabled() and is_plain and isinstance(mode, Mode):
            with without_tracebacks():
                _prepare(prepare, *arguments)
        else:
            prepare(*arguments)
        compute_derived(fgraph)

    @wraps(get_value)
    def watched(self: Any, *args: Any, **options: Any) -> Any:
        if (reads := _reads.get()) is not None:
            reads.append(self)
        return get_value(self, *args, **options)

    vars(watched)["fastpath_watches"] = True
    compat.FunctionMaker.prepare_fgraph = staticmethod(prepare_fgraph)
    SharedVariable.get_value = watched

"""Translates PyTensor's graphs into the tensor IR."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarType
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.type import DenseTensorType
from pytensor.tensor.type_other import MakeSlice, NoneTypeT

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.foreign.nodes import inputs_of

# Some of these are imported only for the translations that they register.
from pytensor_fastpath.compiler.frontend import (  # noqa: F401
    branches,
    calls,
    convolutions,
    costs,
    decompositions,
    dispatch,
    draws,
    exponentials,
    factorisations,
    foreign_calls,
    fourier,
    indices,
    linear_algebra,
    nodes,
    scans,
    searching,
    sorting,
    subscripts,
)
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import (
    ShapeMismatch,
    Unsupported,
    require_supported,
    same_shape,
)
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.graphs.masks import with_choices
from pytensor_fastpath.graphs.patterns import (
    declared_shape,
    has_own_rewrites,
    is_generator,
    is_ours,
    op_name,
)
from pytensor_fastpath.graphs.stabilising import specialised

Clients = Mapping[Variable, Sequence[tuple[Apply, int]]]

_bodies: WeakKeyDictionary[Any, tuple[list[Variable], list[Variable]]] = WeakKeyDictionary()


def dtype_of(x: Variable) -> str | None:
    """The variable's dtype in a kernel, or None if no kernel can hold it."""
    is_array = isinstance(x.type, DenseTensorType | ScalarType) and x.type.dtype in v.DTYPES
    return calls.array_type(x.type)[0] if is_array or is_generator(x) else None


class Translator:
    """`values` starts with the inputs' values. `clients` may omit variables read from outside.

    A node without a translation is refused, unless the translator `allows_foreign_nodes`.
    """

    def __init__(
        self,
        values: dict[Variable, Value],
        clients: Clients,
        lazy_nodes: Mapping[Apply, branches.Path],
        allows_foreign_nodes: bool = False,
    ) -> None:
        self.values, self.clients, self.lazy_nodes = values, clients, lazy_nodes
        self.allows_foreign_nodes = allows_foreign_nodes

    def value_of(self, x: Variable) -> Any:
        if x not in self.values and not isinstance(x.type, NoneTypeT):
            is_array = dtype_of(x) and not is_generator(x)
            require_supported(is_array and isinstance(x, Constant), f"it holds a {x.type}")
            self.values[x] = v.constant(x.data, x.type.dtype)
        return self.values.get(x)

    def translate(self, node: Apply) -> list[Value]:
        for x in node.outputs:
            require_supported(dtype_of(x), f"it holds a {x.type}")
        for x in filter(is_generator, node.inputs):  # a draw changes its generator in place
            require_supported(len(self.clients.get(x, ())) == 1, "a generator is used twice")
        path = self.lazy_nodes.get(node)
        with foreign_calls.probing(None) if path and dispatch.must_be_lazy() else nullcontext():
            results = self._results_or_call(node)
        if path and path[-1] == branches.SHARED and dispatch.must_be_lazy():
            operands = [self.values[x] for x in inputs_of([node]) if x in self.values]
            require_supported(not branches.may_raise(results, operands), "two branches share it")
        for x, value in zip(node.outputs, results, strict=True):
            require_supported(value.dtype == dtype_of(x), "its dtypes do not fit")
            same_shape(value.shape, declared_shape(x))
            if self.clients.get(x):
                dispatch.require_computed(value)
        return results

    def _results_or_call(self, node: Apply) -> list[Value]:
        try:
            return self._results(node)
        except (ShapeMismatch, dispatch.BetterInStock):
            raise
        except Unsupported:
            if not (self.allows_foreign_nodes and foreign_calls.can_call(node)):
                raise
            args = list(map(self.value_of, inputs_of([node])))
            natively = partial(translated, allows_foreign_nodes=False)
            if (results := foreign_calls.called(node, args, natively)) is None:
                raise
            return results

    def _results(self, node: Apply) -> list[Value]:
        op = node.op
        if isinstance(op, compat.IfElse):
            require_supported(not any(map(is_generator, node.outputs)), "it chooses a generator")
            return branches.translate(node, self.value_of, self.lazy_nodes)
        if type(op) in (Subtensor, *compat.INDEX_READS):
            return subscripts.read(node, self.value_of)
        if type(op) in (*compat.INDEX_WRITES, *compat.LABEL_WRITES):
            return subscripts.write(node, self.value_of)
        args = list(map(self.value_of, node.inputs))
        if isinstance(op, RandomVariable):
            return draws.translate(node, *args)
        if hasattr(op, "subgraph_of") and not dispatch.translation_of(op):
            inputs, outputs = op.subgraph_of(node).graph()
            # An inlined kernel's flags for bad indices are false: the enclosing kernel sets them.
            flags = [v.constant(False)] * (len(node.outputs) - len(outputs))
            return [*translated(inputs, outputs, args[: len(inputs)]), *flags]
        if type(op) is Scan:
            return scans.translate(node, args, inlined, self.clients)
        if isinstance(op, OpFromGraph) and not is_ours(op) and not dispatch.translation_of(op):
            return inlined(op, args)
        is_batched, has_kernel = type(op) is Blockwise, hasattr(op, "source") and is_ours(op)
        core_op = op.core_op if is_batched else op
        # If refused, a Blockwise becomes a loop, and an Op with a kernel becomes a call of it.
        with suppress(Unsupported) if is_batched or has_kernel else nullcontext():
            if hasattr(op, "plain_form"):
                return _in_plain_form(op, args)
            translation = dispatch.translation_of(core_op, is_batched)
            if translation is None:
                raise Unsupported(f"it holds {op_name(op)}")
            results = translation(node, core_op, *args)
            return results if isinstance(results, list) else [results]
        if is_batched:
            return _member_by_member(node, args, self.allows_foreign_nodes)
        return calls.called(node, args)


def translated(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    args: Sequence[Value],
    allows_foreign_nodes: bool = True,
) -> list[Value]:
    for x, value in zip(inputs, args, strict=True):
        require_supported(value is not None and value.dtype == dtype_of(x), "its dtypes do not fit")
        same_shape(value.shape, declared_shape(x))
    order, clients = list(toposort(outputs, blockers=inputs)), defaultdict(list)
    for node in order:
        for n, x in enumerate(node.inputs):
            clients[x].append((node, n))
    inside = {x: readers for x, readers in clients.items() if x not in outputs}
    values, lazy_nodes = dict(zip(inputs, args, strict=True)), branches.lazy_nodes(order, outputs)
    translator = Translator(values, inside, lazy_nodes, allows_foreign_nodes)
    for node in order:
        if not isinstance(node.op, MakeSlice):
            for x, value in zip(node.outputs, translator.translate(node), strict=True):
                translator.values.setdefault(x, value)
    results = [translator.value_of(x) for x in outputs]
    for value in results:
        dispatch.require_computed(value)
    made = (translator.values[x] for node in order for x in node.outputs if x in translator.values)
    for fits in foreign_calls.shape_checks(made, results):
        results = [
            value if is_generator(x) else v.require(value, fits, ValueError, "a shape has changed")
            for x, value in zip(outputs, results, strict=True)
        ]
    return results


def _in_plain_form(op: Any, args: Sequence[Value]) -> list[Value]:
    """A small node of an Op of ours may join its neighbours' loops, in terms of plainer Ops."""
    require_supported(args[0].size <= costs.LARGEST_RUNNING_SUM, "it is large")
    inputs = [
        pt.tensor(dtype=x.dtype, shape=[1 if n == 1 else None for n in x.shape]) for x in args
    ]
    return translated(inputs, op.plain_form(*inputs), args)


def inlined(op: Any, args: Sequence[Value]) -> list[Value]:
    """The outputs of an Op's inner graph."""
    require_supported(not has_own_rewrites(getattr(op, "mode", None)), "it has a mode of its own")
    # Read once: the entry may belong to an equal Op, which can be collected at any moment.
    if (body := _bodies.get(op)) is None:
        inputs, outputs = compat.fresh_body(op)
        outputs, is_final = with_choices(outputs), isinstance(op, compat.FUSIBLE_GRAPHS)
        body = _bodies[op] = inputs, outputs if is_final else specialised(outputs, inputs)
    results = translated(*body, args)
    incoming, outgoing = (
        [value for x, value in zip(side, values, strict=True) if is_generator(x)]
        for side, values in zip(body, (args, results), strict=True)
    )
    is_in_order = list(map(draws.origin, incoming)) == list(map(draws.origin, outgoing))
    require_supported(is_in_order, "it does not hand its generators on")
    return results


def _member_by_member(
    node: Apply, args: Sequence[Value], allows_foreign_nodes: bool
) -> list[Value]:
    """A `Blockwise` as a loop over its batch. Without one, it is translated as its core Op is."""
    dispatch.batches_as_declared(node, *args)
    rank = node.op.batch_ndim(node)
    batch = v.common_shape(*(x.shape[:rank] for x in args))
    core_node = node.op._create_dummy_core_node(node.inputs)
    if not (count := prod(batch)) > 0:  # translate one member of zeros, to learn the core shapes
        members = [v.zeros(x.shape[rank:], x.dtype) for x in args]
        results = translated(core_node.inputs, core_node.outputs, members)
        return [v.zeros(batch + x.shape, x.dtype) for x in results]
    loop = scans.Steps(count, args)

    def member(x: Value) -> Value:
        core = x.shape[rank:]
        if all(n == 1 for n in x.shape[:rank]):
            return v.reshape(x, core)
        return loop.row(v.reshape(v.broadcast(x, batch + core), (count, *core)))

    members = list(map(member, args))
    results = translated(
        core_node.inputs, core_node.outputs, members, allows_foreign_nodes or rank > 0
    )
    if count != 1:
        end = loop.end({})
        results = [scans.history(end, x, count) for x in results]
        return [v.reshape(x, batch + x.shape[1:]) for x in results]
    return [v.reshape(x, batch + x.shape) for x in results]

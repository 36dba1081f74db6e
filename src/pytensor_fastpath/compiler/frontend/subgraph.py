"""Part of a graph as plain data, which pickles without recursion."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, NamedTuple

import pytensor
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors, toposort
from pytensor.link.vm import VMLinker
from pytensor.tensor.random.type import RandomGeneratorType

from pytensor_fastpath.compiler.frontend.calls import array_type
from pytensor_fastpath.compiler.ir.kernels import Signature


class Subgraph(NamedTuple):
    """Variables are numbered: the inputs, the constants, and then each step's outputs."""

    inputs: tuple[Any, ...]  # their types
    constants: tuple[tuple[Any, Any], ...]  # each one's type and data
    steps: tuple[tuple[Op, tuple[int, ...], tuple[Any, ...]], ...]  # Op, operands, output types
    outputs: tuple[int, ...]

    @classmethod
    def between(cls, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> "Subgraph":
        nodes = list(toposort(outputs, blockers=inputs))
        constants = [x for x in ancestors(outputs, inputs) if isinstance(x, Constant)]
        variables = (*inputs, *constants, *(x for node in nodes for x in node.outputs))
        numbers: dict[Variable, int] = {}
        for n, x in enumerate(variables):
            numbers.setdefault(x, n)
        steps = (
            (node.op, tuple(numbers[x] for x in node.inputs), tuple(x.type for x in node.outputs))
            for node in nodes
        )
        return cls(
            tuple(x.type for x in inputs),
            tuple((x.type, x.data) for x in constants),
            tuple(steps),
            tuple(numbers[x] for x in outputs),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """An `OpFromGraph` caches its gradients as local functions, which do not pickle."""
        ops = [step[0] for step in self.steps]
        for op in ops:
            op = getattr(op, "core_op", op)
            if isinstance(op, OpFromGraph):
                op._lop_op_cache, op._rop_op_cache = {}, None
            if hasattr(op, "inner_outputs"):
                ops += [node.op for node in op.fgraph.apply_nodes]
        return Subgraph, tuple(self)

    @property
    def output_types(self) -> list[Any]:
        types = [*self.inputs, *(type_ for type_, _ in self.constants)]
        types += [type_ for _, _, made in self.steps for type_ in made]
        return [types[n] for n in self.outputs]

    @property
    def signature(self) -> Signature:
        return Signature(*(tuple(map(array_type, x)) for x in (self.inputs, self.output_types)))

    @property
    def generators(self) -> list[int]:
        """The inputs that are random generators."""
        return [n for n, type_ in enumerate(self.inputs) if isinstance(type_, RandomGeneratorType)]

    @property
    def generator_sources(self) -> dict[int, int]:
        """For each output that is a generator, the input that it is a later state of."""
        sources, first = {n: n for n in self.generators}, len(self.inputs) + len(self.constants)
        for _, operands, types in self.steps if sources else ():
            following = (
                n for n, type_ in enumerate(types, first) if isinstance(type_, RandomGeneratorType)
            )
            sources |= zip(following, [sources[n] for n in operands if n in sources], strict=True)
            first += len(types)
        return {n: sources[x] for n, x in enumerate(self.outputs) if x in sources}

    def graph(self, inputs: Sequence[Variable] = ()) -> tuple[list[Variable], list[Variable]]:
        """Fresh outputs, of their stored types, on these inputs or on fresh ones."""
        variables = list(inputs) or [type_() for type_ in self.inputs]
        variables += [type_.constant_type(type_, data) for type_, data in self.constants]
        for op, operands, types in self.steps:
            variables += Apply(op, [variables[n] for n in operands], [k() for k in types]).outputs
        return variables[: len(self.inputs)], [variables[n] for n in self.outputs]

    def interpreter(self, may_overwrite: bool = False) -> Callable[..., list[Any]]:
        """A function that runs each step as it stands, in Python."""
        lazy = VMLinker(use_cloop=False, c_thunks=False)  # it skips a side that is not taken
        return self.function(Mode(lazy, None), may_overwrite)

    def function(self, mode: Mode, may_overwrite: bool) -> Callable[..., list[Any]]:
        # A scan keeps the function of its step, which might then keep ours from pickling.
        steps = tuple((copy(op), operands, types) for op, operands, types in self.steps)
        inputs, outputs = self._replace(steps=steps).graph()
        arguments = [pytensor.In(x, mutable=may_overwrite) for x in inputs]
        options = {"on_unused_input": "ignore", "accept_inplace": True}
        return pytensor.function(arguments, outputs, mode=mode, **options)


def boundary(outputs: Sequence[Variable], is_inside: Callable[[Variable], bool]) -> list[Variable]:
    """What the outputs are computed from, other than constants."""
    reached, seen = list(dict.fromkeys(outputs)), set(outputs)
    for x in reached:
        new = [y for y in dict.fromkeys(x.owner.inputs) if y not in seen] if is_inside(x) else []
        reached += new
        seen.update(new)
    return [x for x in reached if not (is_inside(x) or isinstance(x, Constant))]

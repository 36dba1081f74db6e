"""The fused Op of format 3, which holds a program of that release's IR and not a subgraph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.compiler.frontend.graph_programs import GraphProgram
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.link.graph_op import GraphOp


class Instruction(NamedTuple):
    """One step of a stored program. `args` are the numbers of earlier instructions."""

    name: str
    args: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    option: Any = None


_NO_ATTRIBUTES = {
    **{"widen": o.Widen, "reshape": o.Reshape, "broadcast": o.Broadcast, "gather": o.Take},
    **{"product": o.MatMul, "row": o.LoopRow, "carry": o.LoopState, "end": o.LoopEnd},
    **{"last": o.LastState, "history": o.History, "total": o.StepTotal, "loop": o.LoopStart},
}
_ONE_ATTRIBUTE = {
    **{"constant": o.Literal, "map": o.Map, "transpose": o.Transpose, "join": o.Concatenate},
    **{"checked": o.CheckIndices, "scatter": o.Scatter},
}
_ATTRIBUTES = {"ramp": o.Ramp, "reduce": o.Reduce, "running": o.Accumulate, "require": o.Require}


def _operation(name: str, option: Any) -> o.Operation:
    if name in ("slice", "patch"):
        ranges = option if name == "slice" else option[0]
        spans = tuple(r.start for r in ranges), tuple(r.step for r in ranges)
        return o.Slice(*spans) if name == "slice" else o.UpdateSlice(*spans, option[1])
    if name in _NO_ATTRIBUTES:
        return _NO_ATTRIBUTES[name]()
    return _ONE_ATTRIBUTE[name](option) if name in _ONE_ATTRIBUTE else _ATTRIBUTES[name](*option)


def _value(x: Instruction, args: Sequence[Value]) -> Value:
    shape = (x.option,) if x.name == "loop" else x.shape
    return Value(_operation(x.name, x.option), args, shape, x.dtype)


class _InstructionProgram(GraphProgram):
    def results(self, args: Sequence[Value]) -> list[Value]:
        values: list[Value] = []
        for x in self.subgraph.steps:
            assert isinstance(x, Instruction)
            operands = [values[n] for n in x.args]
            values.append(args[x.option] if x.name == "input" else _value(x, operands))
        return [values[n] for n in self.subgraph.outputs]


class FusedInstructions(GraphOp):
    program_type = _InstructionProgram
    results: tuple[int, ...]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.instructions = state.get("instructions") or state["program"]
        self.results = state["results"]

    def _types(self, instructions: Sequence[Instruction]) -> tuple[Any, ...]:
        return tuple(pt.TensorType(x.dtype, x.shape) for x in instructions)

    def make_node(self, *inputs: Variable) -> Apply:
        output_types = self._types([self.instructions[n] for n in self.results])
        return Apply(self, inputs, [output_type() for output_type in output_types])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [x.type.shape for x in node.outputs]

    def subgraph_of(self, node: Apply) -> Subgraph:
        inputs = self._types([x for x in self.instructions if x.name == "input"])
        return Subgraph(inputs, (), self.instructions, self.results)

"""The fused Op of format 3, which holds a program of that release's IR and not a subgraph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.graph_programs import GraphProgram
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.link.graph_op import GraphOp


class Instruction(NamedTuple):
    """Its operands are the numbers of earlier instructions."""

    name: str
    args: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    option: Any = None


def _value(x: Instruction, args: Sequence[Value]) -> Value:
    name, shape, dtype = x.name, x.shape, x.dtype
    option: Any = x.option
    integers: Sequence[int] = ()
    match name:
        case "constant":
            name = "literal"
        case "ramp":
            option, integers = None, (option[0], *option[1])
        case "slice":
            option, integers = tuple(r.step for r in option), [r.start for r in option]
        case "patch":
            integers = [r.start for r in option[0]]
            option = tuple(r.step for r in option[0]), option[1]
        case "checked":
            option, integers = False, [option]
        case "loop":
            option, shape = None, (x.option,)
    return Value(name, args, shape, dtype, option, integers)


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
        kinds = self._types([self.instructions[n] for n in self.results])
        return Apply(self, inputs, [kind() for kind in kinds])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [x.type.shape for x in node.outputs]

    def subgraph_of(self, node: Apply) -> Subgraph:
        inputs = self._types([x for x in self.instructions if x.name == "input"])
        return Subgraph(inputs, (), self.instructions, self.results)

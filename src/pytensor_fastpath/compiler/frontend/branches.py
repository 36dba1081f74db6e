"""`ifelse`: each side is a loop of one step, which runs only if that side is taken."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend.scans import history
from pytensor_fastpath.compiler.frontend.subgraph import boundary
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import same_shape
from pytensor_fastpath.compiler.ir.tensors import Value

# The sides that a node stands in, outermost first. A side is an `IfElse` node and its outcome.
# A path ends in SHARED for a node that several sides read: it runs even if none of them is taken.
Path = tuple[Any, ...]
SHARED = "shared"


def lazy_nodes(order: Sequence[Apply], outputs: Sequence[Variable]) -> dict[Apply, Path]:
    """The path of each node that the outputs need only if some side of an `ifelse` is taken."""
    if not any(isinstance(node.op, compat.IfElse) for node in order):
        return {}
    readers = defaultdict[Apply | None, set[Path]](set, {x.owner: {()} for x in outputs})
    paths = {}
    for node in reversed(order):
        paths[node] = path = _enclosing(readers[node])
        for n, x in enumerate(node.inputs):
            is_side = n and isinstance(node.op, compat.IfElse)
            readers[x.owner].add((*path, (node, n <= len(node.outputs))) if is_side else path)
    return {node: path for node, path in paths.items() if path}


def _enclosing(paths: set[Path]) -> Path:
    # What both sides of an `ifelse` read is needed wherever that `ifelse` stands.
    sides = (path for path in paths if path and path[-1] != SHARED)
    paths = paths | {p[:-1] for p in sides if (*p[:-1], (p[-1][0], not p[-1][1])) in paths}
    common = min(paths, key=len, default=())
    while any(path[: len(common)] != common for path in paths):
        common = common[:-1]
    return common if common in paths else (*common, SHARED)


def may_raise(values: Sequence[Value], operands: Sequence[Value]) -> bool:
    added = set(v.postorder(values)) - set(v.postorder(operands))
    return any(isinstance(x.op, o.Require | o.CheckIndices | o.Invoke) for x in added)


def translate(
    node: Apply, value_of: Callable[[Variable], Value], paths: Mapping[Apply, Path]
) -> list[Value]:
    condition, count = v.cast(value_of(node.inputs[0]), "bool"), len(node.outputs)
    sides = []
    for outcome, results in ((True, node.inputs[1 : 1 + count]), (False, node.inputs[1 + count :])):
        inside = {other for other, path in paths.items() if (node, outcome) in path}
        operands = boundary(results, lambda x: x.owner in inside)  # noqa: B023 (it is called now)
        is_taken = condition if outcome else v.elementwise("not", condition)
        sides.append(only_if(is_taken, [*map(value_of, results)], [*map(value_of, operands)]))
    for a, b in zip(*sides, strict=True):
        same_shape(a.shape, b.shape)
    return [v.select(condition, a, b) for a, b in zip(*sides, strict=True)]


def only_if(condition: Value, results: Sequence[Value], operands: Sequence[Value]) -> list[Value]:
    """The results, made from the operands only if the condition holds, and else arbitrary."""
    start = Value(o.LoopStart(is_conditional=True), (condition, *operands), (1,), "")
    outside, inside = set(v.postorder(operands)), dict[Value, Value]()

    def entered(x: Value) -> Value:
        if x in inside or isinstance(x.op, o.ResultMemory):
            return inside.get(x, x)
        return Value(o.InLoop(), (start, x), x.shape, x.dtype)

    for x in v.postorder(results):
        if x.args and x not in outside:
            inside[x] = Value(x.op, [*map(entered, x.args)], x.shape, x.dtype)
    end = Value(o.LoopEnd(), [start], (), "")
    return [v.reshape(history(end, inside[x], 1), x.shape) if x in inside else x for x in results]

"""A pass over pairs in the tensor IR, where a side of unknown length turns out to be short."""

from collections.abc import Sequence
from typing import Any

from pytensor.graph.basic import Apply

from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_supported, same
from pytensor_fastpath.compiler.ir.lengths import SHORT, Length
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.rewrites.pairwise.ops import PairMap
from pytensor_fastpath.rewrites.pairwise.terms import CONDITIONS, Kind, Term

_NAMES = {Kind.SWITCH: "select", Kind.NUMBER: "cast"}
_REDUCTIONS = {"sum": "add", "max": "maximum", "min": "minimum"}


@translates(PairMap)
def _flat_pairs(node: Apply, op: Any, *args: Value) -> list[Value]:
    """Passes then share their loop and their terms. Otherwise each calls its own kernel."""
    layout = op.layout(node.inputs)
    require_supported(set("".join(layout.axes)) == set("ij"), "it has features or runs")
    for _, places in layout.agreements():
        for n, axis in places:
            same(args[n].shape[axis], args[places[0][0]].shape[places[0][1]])
    lengths = {axis: layout.length([x.shape for x in args], axis) for axis in "ij"}
    is_short = any(type(n) is int and n <= SHORT for n in lengths.values())
    require_supported(is_short and all(n > 0 for n in lengths.values()), "it gains from tiles")
    values: dict[Term, Value] = {}
    for term in layout.terms:
        operands = args if term.op is Kind.LEAF else [values[arg] for arg in term.args]
        values[term] = _value(term, operands, lengths, op.dtype)
    results = []
    for target in layout.targets:
        x = v.broadcast(values[target.term], list(lengths.values()))
        if axes := [n for n, axis in enumerate("ij") if axis not in target.kept]:
            x = v.reduce(_REDUCTIONS[target.reduction], v.cast(x, "float64"), axes)
        results.append(v.cast(v.reshape(x, [lengths[a] for a in target.kept]), target.dtype))
    return results


def _value(term: Term, args: Sequence[Value], lengths: dict[str, Length], dtype: str) -> Value:
    def along(x: Value, axes: str) -> Value:
        return v.cast(v.reshape(x, [n if a in axes else 1 for a, n in lengths.items()]), dtype)

    match term.op:
        case Kind.CONSTANT:
            return v.literal(v.constant(term.value, dtype))
        case Kind.INDEX:
            return along(v.arange(lengths[term.payload]), term.payload)
        case Kind.LEAF:
            return along(args[term.payload.source], term.payload.axes)
        case Kind.SINGLE:
            return v.cast(v.cast(args[0], "float32"), dtype)
    own = "bool" if term.op in CONDITIONS else dtype
    return v.elementwise(_NAMES.get(term.op, term.op.value), *args, dtype=own)

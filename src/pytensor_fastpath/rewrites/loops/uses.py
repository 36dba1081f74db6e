"""How the graph reads each result of a scan: summed, its last row, whole, or in part."""

from dataclasses import dataclass, field

import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import walk
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import op_of, scalar_op_of, scalar_value, static_slice
from pytensor_fastpath.rewrites.loops.sequences import first_index

Clients = dict[Variable, list[tuple[Apply, int]]]


@dataclass
class Uses:
    """The nodes that read the values of an array with a row for each step."""

    reduced: list[Apply] = field(default_factory=list)  # sums of a map; last rows of a trace
    others: list[Apply] = field(default_factory=list)

    @property
    def in_part(self) -> bool:
        """Whether only some steps are read. Stock then stores, and often runs, only those."""
        return bool(self.others) and all(map(_reads_few, self.others))


def _reads_few(client: Apply) -> bool:
    if not isinstance(client.op, Subtensor):
        return False
    bounds = static_slice(compat.indices_of(client)[0])
    return bounds is None or bounds.stop is not None or (bounds.start or 0) < 0


def _needs_no_values(client: Apply, place: int, clients: Clients, recomputed: bool) -> bool:
    if isinstance(client.op, Shape | Shape_i):
        return True
    if isinstance(getattr(client.op, "scalar_op", None), ps.Second):
        return place == 0
    if isinstance(client.op, Scan):
        op = client.op
        if not 1 <= place <= op.info.n_seqs:
            return False
        is_gradient = (op.name or "").startswith("grad_of")
        return (recomputed and is_gradient) or not readers(
            op.inner_inputs[place - 1], op.fgraph.clients
        )
    if not (isinstance(client.op, Subtensor | DimShuffle | SpecifyShape) and place == 0):
        return False
    return all(_needs_no_values(*use, clients, recomputed) for use in clients[client.outputs[0]])


def readers(stack: Variable, clients: Clients, recomputed: bool = False) -> list[Apply]:
    """The nodes that read the values. With `recomputed`, a gradient's scan does not count."""
    return [
        use[0] for use in clients.get(stack, ()) if not _needs_no_values(*use, clients, recomputed)
    ]


def uses_of_map(nodes: list[Apply]) -> Uses:
    sums = [n for n in nodes if isinstance(n.op, Sum) and (n.op.axis is None or 0 in n.op.axis)]
    return Uses(sums, [node for node in nodes if node not in sums])


def feeds_a_log(total: Apply, clients: Clients) -> bool:
    users = (client for client, _ in clients[total.outputs[0]])
    return any(isinstance(getattr(user.op, "scalar_op", None), ps.Log) for user in users)


def feeds_a_log_erfc_gradient(scan: Apply, clients: Clients) -> bool:
    """Whether the graph divides by the `erfc` of a formula of the scan's results."""

    def formulas_of(x: Variable) -> list[Variable]:
        nodes = (node for node, _ in clients.get(x, ()))
        return [y for n in nodes if isinstance(n.op, Elemwise) or n.op.view_map for y in n.outputs]

    return any(
        place == 1 and isinstance(getattr(reader.op, "scalar_op", None), ps.TrueDiv)
        for x in walk(scan.outputs, formulas_of)
        if isinstance(scalar_op_of(x), ps.Erfc)
        for reader, place in clients[x]
    )


def uses_of_trace(trace: Variable, clients: Clients) -> Uses:
    uses = Uses()
    for client in readers(trace, clients):
        index = compat.indices_of(client)[0] if isinstance(client.op, Subtensor) else None
        if index is not None and static_slice(first_index(client.outputs[0])) == slice(1, None):
            later = uses_of_trace(client.outputs[0], clients)
            uses.reduced += later.reduced
            uses.others += later.others
        elif isinstance(index, Variable | int) and scalar_value(index) == -1:
            uses.reduced.append(client)
        else:
            uses.others.append(client)
    return uses


def absorb(maps: dict[Variable, Variable], scan: Apply, clients: Clients) -> dict[Variable, Uses]:
    """Adds to `maps` what the graph computes from them row by row, and returns the uses of all."""
    later = set(walk(scan.outputs, lambda x: [y for c, _ in clients.get(x, ()) for y in c.outputs]))
    left_outside: set[Apply] = set()
    while True:
        rows, uses = _absorbed(maps, clients, later, left_outside)
        if not (parts := [x.owner for x in rows if x not in maps and _splits_formula(x, uses[x])]):
            maps.update(rows)
            return uses
        left_outside.update(parts)


def _absorbed(
    maps: dict[Variable, Variable], clients: Clients, later: set[Variable], left_outside: set[Apply]
) -> tuple[dict[Variable, Variable], dict[Variable, Uses]]:
    rows, stacks, absorbed = dict(maps), list(maps), set()
    for stack in stacks:
        for client in readers(stack, clients, recomputed=True):
            if client in absorbed or client in left_outside:
                continue
            if (row := _in_one_step(client, rows, later)) is not None:
                absorbed.add(client)
                rows[client.outputs[0]] = row
                stacks.append(client.outputs[0])
    return rows, {
        stack: uses_of_map([x for x in readers(stack, clients, True) if x not in absorbed])
        for stack in stacks
    }


def _splits_formula(stack: Variable, uses: Uses) -> bool:
    """Whether the formula goes on outside the steps. Stock stabilises a formula only whole."""
    if not isinstance(stack.owner.op, Elemwise):
        return False
    # A `log(sum(exp(x)))` is whole, and its sum is in the steps already.
    if isinstance(scalar_op_of(stack), ps.Log) and isinstance(op_of(stack.owner.inputs[0]), Sum):
        return False
    return any(isinstance(reader.op, Elemwise | DimShuffle) for reader in uses.others)


def _in_one_step(
    client: Apply, maps: dict[Variable, Variable], later: set[Variable]
) -> Variable | None:
    op = client.op
    if isinstance(op, CAReduce) and op.axis and 0 not in op.axis:
        return op(maps[client.inputs[0]][None]).squeeze(0)
    if not isinstance(op, Elemwise) or len(client.outputs) > 1:
        return None
    others = [x for x in client.inputs if x not in maps]
    if any(x.type.shape[0] != 1 for x in others) or later.intersection(others):
        return None
    return op(*(maps[x] if x in maps else x.squeeze(0) for x in client.inputs))

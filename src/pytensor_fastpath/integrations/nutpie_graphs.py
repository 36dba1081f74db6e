"""The two functions of a flat point that nutpie needs: the log-density, and a draw's variables."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import toposort

from pytensor_fastpath.integrations.overheads import without_tracebacks
from pytensor_fastpath.integrations.reuse import reused


class Functions(NamedTuple):
    log_density: Any
    compile_expansion: Callable[[], Any]
    initial_point: Any
    shape_info: tuple[list[str], list[slice], list[Any]]  # of a draw, which starts with the point
    sizes: tuple[int, int]  # of a point and of a draw


def _shapes(host: Any, model: Any, variables: Sequence[Variable]) -> list[Any]:
    """From the types if they tell, as nutpie would build the initial point once more."""
    shapes = [x.type.shape for x in variables]
    packages = {type(node.op).__module__.partition(".")[0] for node in toposort(variables)}
    # Stock never checks the lengths that a user's Op declares.
    if packages <= {"pytensor", "pymc"} and not any(None in shape for shape in shapes):
        return shapes
    by_name = host._compute_shapes(model)
    return [by_name[x.name] for x in variables]


def _flat(variables: Sequence[Variable]) -> Variable:
    tensors = (pt.as_tensor(x, allow_xtensor_conversion=True) for x in variables)
    return pt.concatenate([x.ravel() for x in tensors])


def functions_of(host: Any, log_density: Variable, options: Mapping[str, Any]) -> Functions:
    model, wanted = options["model"], options.get("var_names")
    values = [model.rvs_to_values[x] for x in model.free_RVs]
    names = [x.name for x in values]
    others = [x for x in model.unobserved_value_vars if x.name not in names]
    if wanted is not None:
        wanted = set(wanted)
        others = [x for x in others if x.name in wanted]
    shapes = _shapes(host, model, [*values, *others])
    ends = [0, *accumulate(int(prod(shape)) for shape in shapes)]
    slices = [slice(*pair) for pair in pairwise(ends)]
    point = pt.tensor("_unconstrained_point", dtype="float64", shape=(ends[len(values)],))
    parts = [point[place] for place in slices[: len(values)]]
    unpacked = {
        x: part.reshape(shape).astype(rv.dtype)
        for x, rv, part, shape in zip(values, model.free_RVs, parts, shapes, strict=False)
    }
    unchecked = () if model.check_bounds else ("local_remove_check_parameter",)
    tags = "canonicalize", "stabilize", *unchecked

    @without_tracebacks()
    def differentiated(graph: list[Variable]) -> tuple[list[Variable], None]:
        value = rewrite_graph(graph[0], include=tags)
        pieces = dict(zip(values, graph[1:], strict=True))
        return clone_replace([value, _flat(pt.grad(value, values))], pieces), None

    graph = [log_density, *unpacked.values()]
    outputs, _ = reused(differentiated, [point, *values], graph, "gradient", tags)

    def compiled(results: Sequence[Variable], **options: Any) -> Any:
        with model:
            return sys.modules["pymc.pytensorf"].compile((point,), results, mode="NUMBA", **options)

    functions = (
        compiled(outputs),
        partial(compiled, [_flat([*parts, *others])], givens=[*unpacked.items()]),
    )
    start = host._rv_dict_to_flat_array_wrapper(
        options["pymc_initial_point_fn"], names=names, shapes=shapes[: len(values)]
    )
    shape_info = [*names, *(x.name for x in others)], slices, shapes
    return Functions(*functions, start, shape_info, (ends[len(values)], ends[-1]))

"""`freeze`: a model whose data is constant, for those who compile it themselves."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pytensor.compile.mode import Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pytensor_fastpath import switch
from pytensor_fastpath.integrations.runs import fixable_data
from pytensor_fastpath.integrations.shapes import open_shapes
from pytensor_fastpath.rewrites.framework import remarks
from pytensor_fastpath.tools.explain import explain
from pytensor_fastpath.tools.targets import is_model, logp_and_gradients

_log = logging.getLogger("pymc.fastpath")  # a child of PyMC's logger, so that it shows

# Add no rule here: users' programs rely on which data stays settable.
_WORTH_FREEZING = frozenset(
    (
        *("vectorise_scan", "accumulate_scan", "comparison_product", "staircase_product"),
        *("flipped_cumsum", "cumprod_gradient", "cumsum_kernel", "join_product", "any_match"),
        *("nonzero_matches", "index_by_matches", "scatter_by_matches", "one_hot_product"),
        *("batched_one_hot_product", "sparse_constant_product", "mutable_product"),
        *("exact_distances", "fuse_pairs"),
    )
)


def freeze(model: Any, mode: Mode | str | None = None, *, everything: bool = False) -> Any:
    """A copy of a PyMC model in which the `pm.Data` that unlock a rewrite are constants.

    All other data can still be set. `mode` is the one that the model will be compiled for. With
    `everything`, it freezes all data and dimensions that a sampling run would fix.
    """
    if not is_model(model):
        raise TypeError(f"freeze takes a PyMC model, not {type(model).__name__}")
    if everything:
        fixed = fixable_data(model)
        data = [x for x in model.data_vars if x in fixed]
        dims = [name for name, length in model.dim_lengths.items() if length in fixed]
    else:
        data, dims = _unlocking_data(model, mode), []
    frozen = {"data": [x.name for x in data], "dimensions": dims}
    parts = [f"the {noun} {', '.join(map(repr, names))}" for noun, names in frozen.items() if names]
    _log.info(f"fastpath froze {' and '.join(parts) or 'nothing'}")
    copy = _frozen(model, data, dims)
    if everything and not any(map(_is_settable, ancestors(copy.free_RVs))):
        for value, shape in open_shapes(copy).items():  # no graph uses these types yet
            value.type = value.type.clone(shape=shape)
    return copy


def _is_settable(x: Variable) -> bool:
    return isinstance(x, SharedVariable) and not isinstance(x.type, RandomType)


def _unlocking_data(model: Any, mode: Mode | str | None) -> list[Any]:
    def fired(data: list[Any]) -> Counter[str]:
        with switch.set_to(True), remarks.collecting() as collected:
            explain(logp_and_gradients(_frozen(model, data)), mode)
        return Counter(r.rule for r in collected if r.fired and r.rule in _WORTH_FREEZING)

    used = set(ancestors([*model.basic_RVs, *model.potentials]))
    chosen = [x for x in model.data_vars if isinstance(x, SharedVariable) and x in used]
    if not chosen or (most_fired := fired(chosen)) <= fired([]):
        return []
    for candidate in list(chosen):
        others = [x for x in chosen if x is not candidate]
        if others and fired(others) >= most_fired:
            chosen = others
    return chosen


def _frozen(model: Any, data: list[Any], dims: Sequence[str] = ()) -> Any:
    """PyMC's frozen copy, which would lose `check_bounds`, and in 5.28 refuse initial values."""
    from pymc.model.transform.optimization import freeze_dims_and_data

    plain = {
        rv: start
        for rv, start in model.rvs_to_initial_values.items()
        if start is not None and not isinstance(start, Variable)
    }
    model.rvs_to_initial_values.update(dict.fromkeys(plain))
    try:
        copy = freeze_dims_and_data(model, dims=dims, data=[x.name for x in data])
    finally:
        model.rvs_to_initial_values.update(plain)
    copy.rvs_to_initial_values.update({copy[rv.name]: start for rv, start in plain.items()})
    copy.check_bounds = model.check_bounds
    return copy

"""`freeze`: make constant just the data that keeps a rewrite from firing."""

from collections import Counter
from typing import Any

from pytensor.compile.mode import Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors

from pytensor_fastpath import switch
from pytensor_fastpath.tools.explain import explain
from pytensor_fastpath.tools.targets import is_model


def freeze(model: Any, mode: Mode | str | None = None) -> Any:
    """A copy of a PyMC model in which the `pm.Data` that unlock a rewrite are constants.

    All other data can still be set. `mode` is the one that the model will be compiled for.
    """
    if not is_model(model):
        raise TypeError(f"freeze takes a PyMC model, not {type(model).__name__}")
    from pymc.model.transform.optimization import freeze_dims_and_data

    def frozen(data: list[Any]) -> Any:
        return freeze_dims_and_data(model, dims=[], data=[x.name for x in data])

    def fired(data: list[Any]) -> Counter[str]:
        with switch.set_to(True):
            remarks = explain(frozen(data), mode).fired
        # A guard on strides comes and goes with shapes, and is nothing to freeze data for.
        return Counter(remark.rule for remark in remarks if remark.family != "strides")

    used = set(ancestors([*model.basic_RVs, *model.potentials]))
    chosen = [x for x in model.data_vars if isinstance(x, SharedVariable) and x in used]
    if not chosen or (wanted := fired(chosen)) <= fired([]):
        return frozen([])
    for candidate in list(chosen):
        others = [x for x in chosen if x is not candidate]
        if others and fired(others) >= wanted:
            chosen = others
    return frozen(chosen)

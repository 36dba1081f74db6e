"""The values that are known as a graph is compiled: constants, fixed data, and what they give."""

from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pytensor_fastpath.graphs.patterns import is_ours, op_of, substitute
from pytensor_fastpath.graphs.walks import Walk, holds_for_all
from pytensor_fastpath.rewrites.framework import remarks


def _is_fixed_data(x: Variable) -> bool:
    return is_ours(op := op_of(x)) and isinstance(getattr(op, "value", None), np.ndarray)


def is_known(x: Variable) -> Walk[bool]:
    """Whether `x` has a value at compile time. Unlike `folds`, this counts fixed data too."""
    if x.owner is None or _is_fixed_data(x):
        return x.owner is not None or isinstance(x, Constant)
    if not type(x.owner.op).__module__.startswith("pytensor"):
        return False  # a user's Op may have to run every time
    return (yield from holds_for_all(x.owner.inputs))


def is_data(x: Variable) -> Walk[bool]:
    """Whether `x` depends on constants and shared variables alone, and so on no parameter."""
    if x.owner is None:
        return isinstance(x, Constant | SharedVariable) and not isinstance(x.type, RandomType)
    return (yield from holds_for_all(x.owner.inputs))


def value_of(x: Variable) -> Any:
    """The value of a variable that `is_known`, computed in Python."""
    if isinstance(x, Constant):
        return x.data
    data = {y: pt.constant(y.owner.op.value) for y in ancestors([x]) if _is_fixed_data(y)}
    with remarks.suppress_remarks(), np.errstate(all="ignore"):
        return pytensor.function([], substitute([x], data), mode=Mode("py", None))()[0]

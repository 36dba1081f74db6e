"""Where a variable comes from, in the user's terms: a line of code, and the model's names."""

import re
import sysconfig
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate, islice
from pathlib import Path

from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import walk
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import op_of, scalar_value, wrapped_function
from pytensor_fastpath.scopes import set_within

_PACKAGES = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
_LIBRARIES = str(Path(__file__).parents[2]), *_PACKAGES, sysconfig.get_path("stdlib")
_MOST_NAMES, _MOST_VISITS = 3, 300
_JOINED = "joined_inputs"  # PyMC's name for all parameters in one vector
_TRANSFORM = re.compile(r"_(log_exp_m1|[^_]+)__$")

_sizes: ContextVar[Mapping[str, int]] = ContextVar("fastpath_parameter_sizes")


@contextmanager
def joined_from(sizes: Mapping[str, int]) -> Iterator[None]:
    """Within the block, PyMC's joined vector is taken to hold these parameters, in order."""
    with set_within(_sizes, sizes):
        yield


def _name(x: Variable) -> str | None:
    if isinstance(op_of(x), Subtensor) and x.owner.inputs[0].name == _JOINED:
        sizes, [index] = _sizes.get({}), compat.indices_of(x.owner)
        start = scalar_value(index.start if isinstance(index, slice) else index) or 0
        position = bisect_right(list(accumulate(sizes.values())), start)
        return next(islice(sizes, position, None), None)
    if x.owner is None:
        parameters = list(_sizes.get({}))  # stock drops the slice of a model's only parameter
        return x.name if x.name != _JOINED else parameters[0] if len(parameters) == 1 else None
    return getattr(x.owner.op, "data_name", None)


def nearest_names(variables: Iterable[Variable]) -> tuple[str, ...]:
    """The first few named inputs, parameters and data whose values these are computed from."""

    def operands(x: Variable) -> list[Variable]:
        is_leaf = x.owner is None or isinstance(x.owner.op, Shape | Shape_i) or _name(x)
        return [] if is_leaf else x.owner.inputs

    names = filter(None, map(_name, islice(walk(variables, operands), _MOST_VISITS)))
    plain = dict.fromkeys(_TRANSFORM.sub("", name.removesuffix(".T")) for name in names)
    return tuple(plain)[:_MOST_NAMES]


def library_of(op: Op, outputs: Iterable[Variable]) -> str | None:
    """The installed package that made these results, or else the one that defines their Op."""
    for trace in filter(None, (trace for x in outputs for trace in getattr(x.tag, "trace", ()))):
        for folder in _PACKAGES:
            if (path := Path(trace[-1][0])).is_relative_to(folder):
                return path.relative_to(folder).parts[0].removesuffix(".py")
    package = (getattr(wrapped_function(op), "__module__", "") or op.__module__).partition(".")[0]
    return None if package == "__main__" else package


def user_line(variables: Iterable[Variable]) -> str | None:
    """The `file:line` that made the first of these variables to come from the user's code."""
    for variable in variables:
        for trace in getattr(variable.tag, "trace", ()):
            # PyTensor leaves its own frames out, so the last one is its caller.
            if trace and not trace[-1][0].startswith(_LIBRARIES):
                return f"{trace[-1][0]}:{trace[-1][1]}"
    return None


def defining_line(op: Op) -> str | None:
    """The `file:line` of the function that the Op runs, if that is in the user's code."""
    code = getattr(wrapped_function(op) or op.perform, "__code__", None)
    if code is None or code.co_filename.startswith(_LIBRARIES):
        return None
    return f"{code.co_filename}:{code.co_firstlineno}"

"""Stock graphs for `decompose`, from the few Ops that both MLX and PyTorch have.

Neither has a scan. MLX has no `arange` of unknown length, and PyTorch no negative step.
"""

from collections.abc import Callable

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

# MLX counts the length of an axis in int32.
_LONGEST_AXIS = 2**31


def positions(x: Variable) -> Variable:
    """`arange(len(x))`. The first term is 0, or stock would rewrite the sum into an `arange`."""
    return pt.ones((x.shape[0],), "int64")[:1].set(0).cumsum(0)


def backwards(x: Variable) -> Variable:
    """`x[::-1]`"""
    return x[-1 - positions(x)]


def first_true(mask: Variable, axis: int) -> Variable:
    """The position of the first true entry along an axis, or if there is none, the length."""
    return pt.eq(mask.astype("int32").cumsum(axis), 0).sum(axis)


def by_doubling(
    combine: Callable[[Variable, Variable, Variable], Variable], x: Variable, links: Variable
) -> Variable:
    """y[k] = combine(links[k], y[k - 1], x[k]), or x[k] where the link is zero, as a prefix scan.

    Each round doubles the number of inputs that an entry has combined (Hillis and Steele's scan).
    """
    indices, column = positions(links), (slice(None), *[None] * (x.ndim - 1))
    is_linked = pt.neq(links, 0) & (indices > 0)
    for power in range(((links.type.shape[0] or _LONGEST_AXIS) - 1).bit_length()):
        before = pt.maximum(indices - 2**power, 0)
        x = pt.switch(is_linked[column], combine(links[column], x[before], x), x)
        links, is_linked = links * links[before], is_linked & is_linked[before]
    return x

"""The kernel language's vectors: one register of 512 bits, or two narrower ones.

The two go through a formula side by side, so that each runs while the other waits for a result.

Vectors take `+ - * /` and comparisons, also with a plain number on one side. A comparison gives a
mask, which takes `& | ^ ~`. No operation is reordered or fused unless it is written so, and thus
the same formula gives the same bits wherever it stands.

This module declares the primitives. `vectors.hpp`, `twin_vectors.hpp` and
`numba_vectors.py` define them.
"""

from collections.abc import Callable
from typing import Any

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from pytensor_fastpath.backends.language import Array

Vector = Any
Mask = Any

# The most lanes that a vector has on any machine.
MAX_LANES = 16
# How many running sums fit in the registers beside their operands. It bears on speed alone.
ACCUMULATORS = 8 if __cpu_features__.get("AVX512F") or __cpu_features__.get("ASIMD") else 4


def _declared(*arguments: Any) -> Any:
    raise NotImplementedError("vectors exist only in compiled kernels")


lane_count: Callable[[Array], int] = _declared  # of a vector of the array's dtype
# On a contiguous array of one axis, from an offset: the next entries, or one entry in every lane.
load: Callable[[Array, int], Vector] = _declared
store: Callable[[Array, int, Vector], None] = _declared
spread: Callable[[Array, int], Vector] = _declared
splat: Callable[[Any], Vector] = _declared  # a float32 or float64 in every lane

select: Callable[[Mask, Vector, Vector], Vector] = _declared
fused: Callable[[Vector, Vector, Vector], Vector] = _declared  # a * b + c
root: Callable[[Vector], Vector] = _declared
magnitude: Callable[[Vector], Vector] = _declared
to_single: Callable[[Vector], Vector] = _declared  # rounded to float32's precision
# The bits, moved left or right by the width of the mantissa.
shift_to_exponent: Callable[[Vector], Vector] = _declared
shift_from_exponent: Callable[[Vector], Vector] = _declared  # and put in the mantissa of 2**width

# Of float64 lanes: where the bytes of a uint64, from its lowest on, are not zero.
nonzero_bytes: Callable[[Any], Mask] = _declared
any_lane: Callable[[Mask], bool] = _declared
lane_sum: Callable[[Vector], Any] = _declared

# `lanewise_<name>` applies the C library's function to each lane of its one or two vectors.
LIBRARY = {
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), 1),
    **dict.fromkeys(("sinh", "cosh", "asinh", "acosh", "atanh"), 1),
    **dict.fromkeys(("exp2", "expm1", "log2", "log10", "erf", "erfc", "lgamma", "tgamma"), 1),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), 1),
    **dict.fromkeys(("pow", "atan2", "fmod"), 2),
}
lanewise_sin: Callable[[Vector], Vector] = _declared
lanewise_cos: Callable[[Vector], Vector] = _declared

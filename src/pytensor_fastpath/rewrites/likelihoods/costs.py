"""The thresholds of the likelihood rules. `benchmarks/crossover.py` measures them."""

import pytensor.scalar as ps

# A sum over fewer rows than this takes less time than the call around it.
MIN_ROWS = 256
# Rows are replaced where that divides the work on them by this much.
SAVING = 1.5
# Wider data is not searched for identical rows, nor factorised.
MAX_COLUMNS = 256
# The largest `rows * columns**2` that is factorised. The QR then takes about half a second.
MAX_FACTORISED = 2**32
# The time to read an entry from a table, in units of one vector `exp`.
LOOKUP = 1.25
# Larger tables leave the cache, and then a vector loop computes a term sooner than it reads one.
MAX_TABLE_ENTRIES = 2**17
# Sorting the rows repays its share of a compile from this many gathered and scattered entries,
MIN_SORTED_LOOKUPS = 2**15
# if it saves this share of the work on a row.
MIN_SORTED_SHARE = 0.05
# Beyond this many entries, a factor's parameters and gradient leave the fastest cache.
CACHED_ENTRIES = 2**12

_CHEAP = (
    *(ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Abs, ps.Sqr, ps.Sign, ps.Maximum, ps.Minimum, ps.Clip),
    *(ps.LogicalComparison, ps.FixedLogicalComparison, ps.BinaryBitOp, ps.UnaryBitOp),
    *(ps.Switch, ps.Cast, ps.Second, ps.Identity, ps.Floor, ps.Ceil, ps.Trunc),
    *(ps.TrueDiv, ps.Reciprocal, ps.Sqrt),
)
_EXPONENTIAL = (ps.Exp, ps.Expm1, ps.Log, ps.Log1p, ps.Sigmoid, ps.Tanh, ps.Sin, ps.Cos)
_TWO_EXPONENTIALS = (ps.Pow, ps.Softplus, ps.Log1mexp, ps.Erf, ps.Erfc, ps.Erfcx)


def of_function(scalar_op: ps.ScalarOp | None) -> float:
    """The time for one entry, in units of one vector `exp`. None stands for an Op that copies."""
    if scalar_op is None or isinstance(scalar_op, _CHEAP):
        return 0.15
    if isinstance(scalar_op, _EXPONENTIAL):
        return 1
    return 2 if isinstance(scalar_op, _TWO_EXPONENTIALS) else 5

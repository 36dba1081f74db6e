"""The thresholds of the pairwise rules. `benchmarks/crossover.py` measures them."""

from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.operations import Map

# The functions that run lane by lane, no faster than in stock, and those that gain from vectors.
LIBRARY_CALLS = frozenset(map(Map, (*table.LANE_BY_LANE, "remainder")))
VECTOR_CALLS = frozenset(map(Map, {*table.FUNCTIONS} - {"sign", "round_away"})) - LIBRARY_CALLS

# Below this many pairs, times features, setting up the loop costs more than it saves.
MIN_WORK = 2**12
# With fewer pairs than this, a loop needs 16 times `MIN_WORK` to gain.
MIN_PAIRS = 2**10
# With fewer than this there are no pairs to speak of, as in the gradient of a small covariance.
FEWEST_PAIRS = 32
# Without features, stock's own fusion is as fast below these: on JAX for any formula, and on Numba
# for one that gains nothing from vectors.
MIN_JAX_PAIRS, MIN_NUMBA_PAIRS = 5000, 2**20
# Without features or a mask, fewer pairs are left to the kernel that fuses the rest of the graph.
# That kernel stores what a second pass would recompute, which gains only within the cache.
MIN_TILED_PAIRS = 2**17
# From this size, the `tanh` of any matrix is taken with vectors.
MIN_TANH = 2**16
# Up to this many features are kept in registers, in the same loop as the rest of the formula.
UNROLLED_FEATURES = 6
# With fewer columns than this, the vectors run along the rows, if those are more.
SHORT_SIDE = 64
# A list of indices that takes fewer of the pairs than this is left to stock's indexing.
MIN_INDEXED_SHARE = 0.2
# A matrix that several passes need is kept between them: up to this size if it is a sum over many
# features, and short of HUGE if it calls the C library.
KEPT_PAIRS = 2**18
# A matrix with a vector function is kept up to this size, if the formula reads or stores others.
CACHED_PAIRS = 2**15
# A constant of this many entries is not folded.
HUGE = 2**23
# From this many features, a sum of products goes to BLAS.
MIN_FEATURES_FOR_BLAS = 16
# Below `FEW_ROWS` rows or columns, with `LONG_ROW` features for each, vectors run along features.
FEW_ROWS, LONG_ROW = 16, 12
# On JAX, with fewer rows or columns than this, the sums over features are left to XLA.
JAX_FEW_ROWS = 16
# `differences @ A` is unrolled into the loop up to this many features.
MAX_TRANSFORMED = 6
# From this many pairs, an `argmin` takes two passes and stores no matrix.
MIN_ARGMAX_PAIRS = 2**16

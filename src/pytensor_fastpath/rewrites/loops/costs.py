"""The thresholds of the loop rules. `benchmarks/crossover.py` measures them."""

from pytensor_fastpath.rewrites.framework.rule import Backend

# The most entries in a chunk's largest array. A few such arrays fit in the last-level cache.
CHUNK_ENTRIES = 2**19
# Steps whose arrays are no larger than this take about as much memory as their sequences do.
SMALL_STEP = 8
# From this size XLA is faster a step at a time, unless the steps' products merge into one.
JAX_UNCHUNKED_STEP = 2**4
# Copying this many entries of a lookup takes as long as a step of stock's scan, which views them.
MAX_COPIED, MAX_COPIED_ON_C = 2**7, 2**12
# Ranges are padded to one length if that makes at most 6 times the work. A step of stock's scan
# counts as 32 entries more.
MOST_PADDING, ENTRIES_PER_STEP = 6, 32


def max_copied(backend: Backend | None) -> int:
    return MAX_COPIED if backend in (Backend.NUMBA, Backend.JAX) else MAX_COPIED_ON_C

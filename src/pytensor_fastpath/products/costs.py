"""The thresholds of the product rules. `benchmarks/crossover.py` measures them."""

from dataclasses import dataclass

from pytensor_fastpath.rule import Backend


@dataclass(frozen=True)
class Prices:
    """Times, in units of the time that BLAS spends on one entry of a dense matrix."""

    layer: float  # one label of one row
    entry: float  # one entry of a CSR matrix
    row: float  # one row of a CSR matrix
    node: float  # one more Op in the graph


# About 1.3 times the measured figures, as other machines differ and ties go to stock.
NATIVE_VECTOR = Prices(layer=5, entry=8, row=10, node=4000)
# Against several vectors BLAS reuses each entry from registers, which a sparse loop cannot.
NATIVE_MATRIX = Prices(layer=11, entry=23, row=4, node=2000)
JAX_VECTOR = Prices(layer=13, entry=26, row=10, node=20_000)
JAX_MATRIX = Prices(layer=13, entry=125, row=13, node=10_000)

# A column with a greater share of entries than this is left to BLAS,
DENSE_COLUMN = 0.25
# and so is a group of columns that is no more than this many times as wide as its layers.
LAYER_IN_DENSE_COLUMNS = 3
# The loop over a row's labels is unrolled. Longer rows are as fast in CSR.
MAX_LAYERS = 12
# Below this many entries the call is all that a product costs.
TINY_MATRIX = 1024
# A row-wise Kronecker product is taken apart from this many entries, which leave the cache, if
# its factors are this many times smaller.
MIN_KRONECKER, KRONECKER_SAVING = 2**16, 5
# A matrix of this many entries is left for a loop over pairs to compute as it goes.
NEVER_FOLDED = 2**23
# The boolean kernel takes this many vectors in one pass. For more, casting for BLAS can win.
MASK_MAX_VECTORS = 4


def prices(backend: Backend | None, vectors: int | None) -> Prices:
    if backend is Backend.JAX:
        return JAX_VECTOR if vectors == 1 else JAX_MATRIX
    return NATIVE_VECTOR if vectors == 1 else NATIVE_MATRIX

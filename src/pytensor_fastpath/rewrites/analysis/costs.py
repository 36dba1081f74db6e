"""What a product costs in each form. `benchmarks/crossover.py` and `prices.py` measure it."""

from dataclasses import dataclass

from pytensor_fastpath.rewrites.framework.rule import Backend


@dataclass(frozen=True)
class Prices:
    """Times, in units of the time that BLAS spends on one entry of a dense matrix."""

    layer: float  # one label of one row
    entry: float  # one entry of a CSR matrix
    row: float  # one row of a CSR matrix
    node: float  # one more Op in the graph


# These are about 1.3 times the measured times, so that a close call on any CPU goes to stock.
NATIVE_VECTOR = Prices(layer=5, entry=8, row=10, node=4000)
# Against several vectors BLAS reuses each entry from registers, which a sparse loop cannot.
NATIVE_MATRIX = Prices(layer=11, entry=23, row=4, node=2000)
JAX_VECTOR = Prices(layer=13, entry=26, row=10, node=20_000)
JAX_MATRIX = Prices(layer=13, entry=125, row=13, node=10_000)

# Below this many entries, the overhead of the call outweighs the product itself.
TINY_MATRIX = 1024


def prices(backend: Backend | None, vectors: int | None) -> Prices:
    if backend is Backend.JAX:
        return JAX_VECTOR if vectors == 1 else JAX_MATRIX
    return NATIVE_VECTOR if vectors == 1 else NATIVE_MATRIX

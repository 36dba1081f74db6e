"""What is known about a matrix in a product: enough to multiply by it without building it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pytensor_fastpath.graphs.patterns import along
from pytensor_fastpath.rewrites.analysis.headroom import (
    may_shrink,
    with_headroom,
    with_headroom_in_gradient,
)
from pytensor_fastpath.rewrites.framework.factors import Factors
from pytensor_fastpath.rewrites.framework.remarks import Declined
from pytensor_fastpath.rewrites.framework.rule import Context


class Operand(ABC):
    """A description of a matrix. Both products keep the dtype and the other axes of `x`."""

    @property
    @abstractmethod
    def summary(self) -> str:
        """Completes the sentence "the matrix ..." in `explain`: what it is, and what is done."""

    @property
    def stored_bytes(self) -> int | None:
        """The memory that stands in for the matrix, if it is known at compile time."""
        return None

    @abstractmethod
    def times(self, x: Variable, axis: int) -> Variable:
        """The matrix times each vector along `axis` of `x`."""

    @abstractmethod
    def transposed_times(self, x: Variable, axis: int) -> Variable:
        """The transposed matrix times each vector along `axis` of `x`."""

    def row_sums(self, ones: Variable) -> Variable:
        """The product with a vector of ones, which some operands need not read."""
        return self.times(ones, 0)

    def occupied(self, axis: int) -> Variable | None:
        """Whether each row (axis 0) or column has an entry, if some are known to have none."""
        return None

    def adds_up(self, axis: int) -> bool:
        """Whether a row (axis 0) or a column may have more than one entry."""
        return True

    @property
    def T(self) -> "Operand":
        return Transposed(self)


@dataclass(frozen=True)
class Use:
    """How a matrix is used, which decides whether a description is valid and worth it."""

    context: Context
    dtype: str  # of the product
    vectors: int | None  # how many vectors the matrix multiplies at once, if known
    binary_only: bool = False  # only 0 and 1 are valid, as a cast or a product may wrap
    skips_zeros: bool = False  # the matrix is a `where` mask: a zero hides even an infinity


# Given a variable with two varying axes, describes it as the matrix over those.
Recogniser = Callable[[Variable, Use], Operand | Declined | None]


@dataclass(frozen=True)
class Derived(Operand):
    """An operand made from another, which `explain` describes in its place."""

    base: Operand

    @property
    def summary(self) -> str:
        return self.base.summary

    @property
    def stored_bytes(self) -> int | None:
        return self.base.stored_bytes


@dataclass(frozen=True)
class Transposed(Derived):
    def times(self, x: Variable, axis: int) -> Variable:
        return self.base.transposed_times(x, axis)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return self.base.times(x, axis)

    def occupied(self, axis: int) -> Variable | None:
        return self.base.occupied(1 - axis)

    def adds_up(self, axis: int) -> bool:
        return self.base.adds_up(1 - axis)

    @property
    def T(self) -> Operand:
        return self.base


@dataclass(frozen=True)
class Dense(Operand):
    matrix: Variable

    @property
    def summary(self) -> str:
        return "is dense"

    def times(self, x: Variable, axis: int) -> Variable:
        matrix = self.matrix.astype(x.dtype)
        if x.ndim > 1 and axis == x.ndim - 1:
            return pt.tensordot(x, matrix, [[axis], [1]])
        return pt.moveaxis(pt.tensordot(matrix, x, [[1], [axis]]), 0, axis)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return Dense(self.matrix.T).times(x, axis)


@dataclass(frozen=True)
class Scaled(Derived):
    """diag(rows) @ base @ diag(columns), where each factor is a vector or a scalar."""

    rows: Factors
    columns: Factors
    # Whether PyTensor may still differentiate the products that this operand builds.
    awaits_gradient: bool = field(default=False, kw_only=True)

    @property
    def summary(self) -> str:
        return f"is scaled by row or column, and otherwise {self.base.summary}"

    def times(self, x: Variable, axis: int) -> Variable:
        def scale(y: Variable, factors: Factors) -> Variable:
            return factors.map(lambda factor: along(factor, axis, y.ndim)).times(y)

        product = with_headroom(
            lambda y: scale(self.base.times(y, axis), self.rows),
            scale(x, self.columns),
            self.scales_sums(0),
        )
        if self.awaits_gradient and self.scales_sums(1):
            return with_headroom_in_gradient(product, [x, *self.rows, *self.columns])
        return product

    def adds_up(self, axis: int) -> bool:
        return self.base.adds_up(axis)

    def scales_sums(self, axis: int) -> bool:
        """Whether a scale under 1 may follow the sums of rows (axis 0) or of columns."""
        return self.adds_up(axis) and may_shrink(self.columns if axis else self.rows)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return replace(self, base=self.base.T, rows=self.columns, columns=self.rows).times(x, axis)


@dataclass(frozen=True)
class Summed(Operand):
    terms: Sequence[Operand]

    @property
    def summary(self) -> str:
        summaries = list(dict.fromkeys(term.summary for term in self.terms))
        each = "each " if len(summaries) == 1 else "one "
        return f"is a sum of terms: {each}" + "; one ".join(summaries)

    @property
    def stored_bytes(self) -> int | None:
        sizes = [term.stored_bytes for term in self.terms]
        return None if None in sizes else sum(filter(None, sizes))

    def times(self, x: Variable, axis: int) -> Variable:
        return pt.add(*(term.times(x, axis) for term in self.terms))

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return pt.add(*(term.transposed_times(x, axis) for term in self.terms))


def summed(terms: Sequence[Operand]) -> Operand:
    return terms[0] if len(terms) == 1 else Summed(terms)


@dataclass(frozen=True)
class Blocks(Operand):
    """Matrices side by side. One width may be unknown: that block takes what the others leave."""

    blocks: Sequence[Operand]
    widths: Sequence[int | None]

    @property
    def summary(self) -> str:
        return "has blocks: one " + "; one ".join(block.summary for block in self.blocks)

    def times(self, x: Variable, axis: int) -> Variable:
        known_widths = [width for width in self.widths if width is not None]
        # One block takes all that the others leave of `x`, so it checks the length of `x`.
        open_block = self.widths.index(None) if None in self.widths else len(known_widths) - 1
        from_start = list(accumulate(known_widths[:open_block]))
        after = [width for width in self.widths[open_block + 1 :] if width is not None]
        from_end = [-offset for offset in accumulate(reversed(after))][::-1]
        edges, count = [None, *from_start, *from_end, None], len(self.blocks)
        pieces = (x[(slice(None),) * axis + (slice(*edges[b : b + 2]),)] for b in range(count))
        terms = [block.times(piece, axis) for block, piece in zip(self.blocks, pieces, strict=True)]
        return pt.add(*terms)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return pt.concatenate([block.transposed_times(x, axis) for block in self.blocks], axis)

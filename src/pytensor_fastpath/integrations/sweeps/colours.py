"""Updates at once the entries that share no term, which form one colour of their graph."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy import sparse

from pytensor_fastpath.integrations.sweeps.dependence import Array, Dependence, Matrix, widths
from pytensor_fastpath.integrations.sweeps.known import Unknown
from pytensor_fastpath.integrations.sweeps.terms import Assuming

# Makes a function of the entries, of these further inputs, and then of the other parameters.
Compile = Callable[[Sequence[Variable], Sequence[Variable]], Any]


def is_accepted(log_ratio: Any, log_uniform: Any) -> Any:
    """The rule of PyMC's `metrop_select`, for numbers or for variables."""
    return (log_uniform < log_ratio) & (log_ratio < np.inf)


def colouring(touched: Matrix, most: int) -> Array:
    """A greedy colouring of the entries, such that no row of `touched` holds a colour twice."""
    colours = np.zeros(touched.shape[1], int)
    if widths(touched).max(initial=0) > most:
        raise Unknown
    by_entry = touched[widths(touched) > 1].tocsc()
    used = [0] * by_entry.shape[0]  # for each shared term, a bit for each of its colours
    for entry in np.flatnonzero(widths(by_entry)):
        terms = by_entry.indices[by_entry.indptr[entry] : by_entry.indptr[entry + 1]].tolist()
        taken = reduce(or_, (used[term] for term in terms))
        lowest_free = ~taken & (taken + 1)
        if lowest_free.bit_length() > most:
            raise Unknown
        colours[entry] = lowest_free.bit_length() - 1
        for term in terms:
            used[term] |= lowest_free
    return colours


def _joined(arrays: Sequence[Variable], dtype: str) -> Variable:
    return pt.concatenate([x.ravel() for x in arrays]) if arrays else pt.zeros(0, dtype)


class Coloured:
    """Evaluates all terms before and after a colour's proposals, and sums the changes by entry."""

    def __init__(
        self, model: Assuming, dependence: Dependence, most: int, compile: Compile
    ) -> None:
        matrices = [dependence.of(x) for x in (*model.terms, *model.assumptions)]
        if any(matrix is None for matrix in matrices):
            raise Unknown
        nothing = sparse.csr_array((0, dependence.count), dtype=bool)
        touched = sparse.vstack([nothing, *matrices], "csr")
        self.colours = colouring(touched, most)
        sizes = [dependence.known.size(x) for x in model.terms]
        self._is_sure = np.repeat(np.array(model.is_sure, bool), sizes)
        by_entry = touched.T.tocsr().astype(float)
        self._members = [np.flatnonzero(self.colours == n) for n in range(self.colours.max() + 1)]
        self._terms = [by_entry[x][:, : sum(sizes)] for x in self._members]
        self._assumptions = [by_entry[x][:, sum(sizes) :] for x in self._members]
        finite = [pt.all(abs(x) < np.inf) for x in dependence.taken_as_finite]
        outputs = [_joined(model.terms, "float64"), _joined(model.assumptions, "bool"), *finite]
        self._evaluate = compile([], outputs)

    def log_ratios(self, q: Array, proposal: Array, others: list[Array], colour: int = 0) -> Array:
        """For each entry of the colour, the change in the log-density if it alone moves."""
        members, moved = self._members[colour], q.copy()
        moved[members] = proposal[members]
        before, held, *were_finite = self._evaluate(q, *others)
        after, holds, *are_finite = self._evaluate(moved, *others)
        if not all([np.isfinite(before).all(), held.all(), *were_finite, *are_finite]):
            raise Unknown
        if not holds.all():
            is_impossible = self._terms[colour] @ (self._is_sure & ~np.isfinite(after)) > 0
            if (self._assumptions[colour] @ ~holds)[~is_impossible].any():
                raise Unknown
        return np.asarray(self._terms[colour] @ (after - before))

    def order(self, rng: np.random.Generator, wanted: Array | None) -> Array:
        """The entries colour by colour, with the colours in a random order."""
        return np.concatenate([self._members[n] for n in rng.permutation(len(self._members))])

    def __call__(
        self, q: Array, proposal: Array, log_uniforms: Array, order: Array, others: list[Array]
    ) -> Array:
        q, ratios, done = q.copy(), np.empty(len(q)), 0
        while done < len(q):
            members = self._members[colour := self.colours[order[done]]]
            ratios[members] = self.log_ratios(q, proposal, others, colour)
            accepted = members[is_accepted(ratios[members], log_uniforms[members])]
            q[accepted] = proposal[accepted]
            done += len(members)
        return ratios

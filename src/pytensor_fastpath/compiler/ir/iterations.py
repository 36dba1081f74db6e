"""Loops within an expression, such as a series that runs until it has converged in every lane."""

from collections.abc import Sequence
from typing import NamedTuple

from pytensor_fastpath.compiler.ir.expressions import Expr, Op, select, variable, widest
from pytensor_fastpath.compiler.ir.traversal import serialised, substituted


class Iteration:
    """A loop. Each step replaces the leading variables by `updates`; the others are invariant.

    Steps are taken while the first variable is true.
    """

    def __init__(self, variables: Sequence[Expr], updates: Sequence[Expr]) -> None:
        self.variables, self.updates = variables, updates
        self._text = serialised([*variables, *updates])

    def __repr__(self) -> str:
        return self._text

    @property
    def results(self) -> list["Final"]:
        return [Final(self, n) for n in range(len(self.updates))]

    def in_lanes(self, args: Sequence[Expr]) -> tuple[dict[Expr, Expr], dict[Expr, Expr]]:
        """Vectorises the loop: each state variable's first and next value, with the results first.

        A lane that has finished keeps its state. What is the same in all lanes, such as a counter,
        also runs on in a scalar, so that formulas of it stay scalars.
        """
        lanes, start = widest(args), dict(zip(self.variables, args, strict=True))
        updates = dict(zip(self.variables, self.updates, strict=False))
        varying = {x for x, arg in start.items() if arg.lanes == lanes}
        while more := {x for x, y in updates.items() if any(map(y.varies_with, varying))} - varying:
            varying |= more
        vectors = {x: variable("state", x.dtype, lanes) for x in updates}
        scalars = {x: variable("shared", x.dtype) for x in updates if x not in varying}
        new = dict(zip(updates, substituted(self.updates, start | vectors | scalars), strict=True))
        goes_on = vectors[self.variables[0]]
        firsts = {state: start[x] for x, state in (*vectors.items(), *scalars.items())}
        nexts = {state: select(goes_on, new[x], state) for x, state in vectors.items()}
        return firsts, nexts | {state: new[x] for x, state in scalars.items()}


class Final(NamedTuple):
    """One part of the state after the last step, as a function of the variables' first values."""

    iteration: Iteration
    number: int

    @property
    def dtype(self) -> str:
        return self.iteration.updates[self.number].dtype

    def __call__(self, *args: Expr) -> Expr:
        return Expr(Op.ITERATE, args, self.dtype, widest(args), self)

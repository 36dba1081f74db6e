"""Moves out of a loop what none of its steps changes."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytensor_fastpath.compiler.ir.expressions import Expr, Op, Operand
from pytensor_fastpath.compiler.ir.statements import (
    Builder,
    Let,
    Statement,
    expressions_of,
    nested,
    written_by,
)


def invariants(loop: Statement) -> list[Expr]:
    """The largest loop-invariant expressions, except those within a condition or an inner loop."""
    written = {source for statement in nested([loop]) for source in written_by(statement)}
    stack = [x for statement in getattr(loop, "body", ()) for x in expressions_of(statement)]
    seen, hoisted = set(stack), []
    for x in stack:
        if x.sources.isdisjoint(written):
            if x.args:
                hoisted.append(x)
            continue
        operands = x.args[::2] if x.op is Op.BRANCH else x.args
        stack += [arg for arg in operands if arg not in seen]
        seen.update(operands)
    return hoisted


@contextmanager
def hoisting_loop(
    code: Builder, index: Expr | str, start: Operand, stop: Operand, step: Operand = 1
) -> Iterator[Expr]:
    """A loop with its invariants before it. They must be safe to compute even for no steps."""
    with code.loop(index, start, stop, step) as counter:
        yield counter
    code.body[-1:-1] = map(Let, invariants(code.body[-1]))

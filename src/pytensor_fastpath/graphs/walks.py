"""Recursion over a graph in time linear in its size, and at any depth."""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")

# A recursive function, written with `result = yield arguments` in place of each call of itself.
Walk = Generator[tuple[Any, ...], Any, T]


def walked(
    function: Callable[..., Walk[T]], *arguments: Any, known: dict[Any, T] | None = None
) -> T:
    """Runs a `Walk` without Python's stack. `known` memoises its results by their arguments."""
    known = {} if known is None else known
    if arguments in known:
        return known[arguments]
    stack: list[tuple[tuple[Any, ...], Walk[T]]] = [(arguments, function(*arguments))]
    result: Any = None
    while stack:
        key, generator = stack[-1]
        try:
            request = generator.send(result)
        except StopIteration as stop:
            result = known[key] = stop.value
            stack.pop()
            continue
        result = known.get(request)
        if request not in known:
            stack.append((request, function(*request)))
    return known[arguments]


def each(operands: Any, *rest: Any) -> Walk[list[Any]]:
    """`yield from` this for the results on all operands, with the same further arguments."""
    results = []
    for operand in operands:
        results.append((yield (operand, *rest)))
    return results


def holds_for_all(operands: Any) -> Walk[bool]:
    """`yield from` this to test the operands in turn, up to the first that fails."""
    for operand in operands:
        if not (yield (operand,)):
            return False
    return True

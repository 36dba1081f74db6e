"""Sums of products of symbols, in which equal products have been collected."""

from collections import Counter
from collections.abc import Hashable, Iterable
from functools import reduce

Product = frozenset[tuple[Hashable, int]]  # symbols and their exponents
Polynomial = dict[Product, float]

ONE: Product = frozenset()


def symbol(name: Hashable, exponent: int = 1) -> Product:
    return frozenset({(name, exponent)})


def times(*products: Product) -> Product:
    exponents: Counter[Hashable] = Counter()
    for product in products:
        exponents.update(dict(product))
    return frozenset(pair for pair in exponents.items() if pair[1])


def inverse(product: Product) -> Product:
    return frozenset((name, -n) for name, n in product)


def collected(terms: Iterable[tuple[Product, float]]) -> Polynomial:
    total: Polynomial = {}
    for product, weight in terms:
        total[product] = total.get(product, 0.0) + weight
    return total


def added(*operands: Polynomial) -> Polynomial:
    return collected(term for operand in operands for term in operand.items())


def multiplied(*operands: Polynomial) -> Polynomial:
    def pairwise(a: Polynomial, b: Polynomial) -> Polynomial:
        return collected((times(p, q), v * w) for p, v in a.items() for q, w in b.items())

    return reduce(pairwise, operands, {ONE: 1.0})


def divided(operand: Polynomial, divisor: Polynomial, count: int) -> Polynomial | None:
    """operand / divisor**count, if that only takes factors out of each product."""
    for _ in range(count):
        if len(divisor) != 1 or 0 in divisor.values():
            return None
        [(factors, weight)] = divisor.items()
        if any(dict(p).get(name, 0) / n < 1 for p in operand for name, n in factors):
            return None
        operand = multiplied(operand, {inverse(factors): 1 / weight})
    return operand


def negated(operand: Polynomial) -> Polynomial:
    return {product: -weight for product, weight in operand.items()}


def split(product: Product, kinds: type | tuple[type, ...]) -> tuple[Product, Product]:
    """The factors whose symbols are of these types, and the others."""
    chosen = frozenset(pair for pair in product if isinstance(pair[0], kinds))
    return chosen, product - chosen

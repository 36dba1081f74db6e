"""Products with a reversed operand. The same product on a contiguous one is the limit."""

from functools import partial

import pytensor.tensor as pt
from timing import assert_agree, compiled_call, heading, microseconds, normal, row

OPERANDS = {
    "100 x 1000 by a vector": (normal(1000, 100).T, normal(1000)),
    "100 x 1000 by 1000 x 8": (normal(1000, 100).T, normal(1000, 8)),
    "20 of 100 x 100 by 100 x 4": (normal(20, 100, 100), normal(20, 100, 4)),
}


def product(*values):
    a, b = (pt.tensor(shape=(None,) * value.ndim) for value in values)
    return [a, b], [a @ b], values


def run(backends):
    columns = ("stock", "plugin", "NumPy", "contiguous, stock", "contiguous, plugin")
    heading("Reversed rows, microseconds", "product", "backend", *columns)
    for name, (a, b) in OPERANDS.items():
        flipped = a[..., ::-1, :]
        for backend in (backend for backend in backends if backend != "jax"):
            calls = [
                compiled_call(partial(product, operand, b), backend, plugin)
                for operand in (flipped, flipped.copy("K"))
                for plugin in (False, True)
            ]
            calls.insert(2, partial(lambda a, b: [a @ b], flipped, b))
            assert_agree(calls)
            row(name, backend, *microseconds(calls))

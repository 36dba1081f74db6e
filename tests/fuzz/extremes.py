"""Formulas that are right only as stock rewrites them, at such values, in each rewritten place."""

import numpy as np
import pytensor
import pytensor.tensor as pt

# Each with the arguments at which it overflows, cancels or has a special value as written.
FORMULAS = {
    "softplus": (lambda z: pt.log(1 + pt.exp(z)), (800, -50)),
    "log_complement": (lambda z: pt.log(1 - pt.sigmoid(z)), (40, 800)),
    "log_sigmoid": (lambda z: pt.log(pt.sigmoid(z)), (-800, 45)),
    "log1p": (lambda z: pt.log(1 + z), (1e-18,)),
    "expm1": (lambda z: pt.exp(z) - 1, (1e-18,)),
    "logistic": (lambda z: pt.exp(z) / (1 + pt.exp(z)), (800,)),
    "log1mexp": (lambda z: pt.log(1 - pt.exp(z)), (-1e-18, -50)),
    "log_erfc": (lambda z: pt.log(pt.erfc(z)), (40,)),
    "erf_tail": (lambda z: 1 - pt.erf(z), (7,)),
    "log_of_exp": (lambda z: pt.log(pt.exp(z)), (800, -800)),
    "ratio": (lambda z: pt.exp(z) / pt.exp(0.999 * z), (800, -800)),
    "product": (lambda z: pt.exp(z) * pt.exp(-0.999 * z), (800,)),
    "log_add_exp": (lambda z: pt.log(pt.exp(z) + pt.exp(2 * z)), (800, -800)),
    "power": (lambda z: z**-1.5 + z**2.5, (-0.0, -np.inf)),
}


def _scan(step, *sequences, **options):
    return pytensor.scan(step, list(sequences), return_updates=False, **options)


# From a formula, a matrix X whose entries are its arguments, and a vector w of ones.
PLACES = {
    "loops": {
        "product": lambda f, X, w: _scan(lambda x: f(x @ w / w.size), X).sum(),
        "maximum": lambda f, X, w: _scan(lambda x: f((x * w).max()), X).sum(),
        "rows": lambda f, X, w: _scan(lambda x: f(x * w), X).sum(0),
        "stored": lambda f, X, w: _scan(lambda x: f(x * w).mean(), X),
        "outside": lambda f, X, w: f(_scan(lambda x: (x * w).mean(), X)).sum(),
        "beside": lambda f, X, w: (f(_scan(lambda x: (x * w).mean(), X)) * X[:, 0]).sum(),
        "carried": lambda f, X, w: _scan(
            lambda x, s: s + f(x @ w / w.size), X, outputs_info=[pt.zeros((), "float64")]
        )[-1],
        "log_sum": lambda f, X, w: pt.log(_scan(lambda x: pt.exp(x * w), X).sum()),
    },
    "pairwise": {
        "outer": lambda f, X, w: f(X[:, 0][:, None] * w).sum(1),
        "features": lambda f, X, w: f((X[:, None] * pt.outer(w, w)[None]).mean(-1)).sum(1),
        "masked": lambda f, X, w: pt.tril(f(X[:, 0][:, None] * w), 200).sum(),
    },
}


def build(builder, family):
    """The inputs with their values, and the outputs."""
    name, place = builder.pick(*FORMULAS), builder.pick(*PLACES[family])
    formula, arguments = FORMULAS[name]
    at = builder.pick(*arguments)
    builder.story += [name, at, place]
    shape = (3, 2) if family == "loops" else (70, 70)
    X, w = builder.given(np.full(shape, float(at)), 0), builder.given(np.ones(shape[1]), 0)
    out = PLACES[family][place](formula, X, w)
    gradient = pt.grad(out.sum(), w)
    return builder.values, builder.pick([out, gradient], [out, gradient], [out], [gradient])

"""Prints the polynomials of `loopir.maths`: `python -m tests.compiler.coefficients`."""

import mpmath as mp

mp.mp.dps = 60


def _erfcx_over_t(s):
    t = (s + 1) / 2
    x = 4 / t - 4
    return mp.exp(x * x) * mp.erfc(x) / t


def _stirling(w):
    x = 1 / mp.sqrt(w)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def _digamma_tail(w):
    x = 1 / mp.sqrt(w)
    return (mp.log(x) - 1 / (2 * x) - mp.digamma(x)) / w


def _atanh_tail(z):
    s = mp.sqrt(z)
    return (2 * mp.atanh(s) / s - 2) / z


# The function, its range, and the number of terms.
POLYNOMIALS = {
    "_ATANH": (_atanh_tail, [1e-40, (3 - 2 * mp.sqrt(2)) ** 2], 7),
    "_ERF": (lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z), [1e-40, 1], 12),
    "_ERFCX": (_erfcx_over_t, [-1, 1], 24),
    "_GAMMALN_NEAR_TWO": (
        lambda z: mp.loggamma(2 + z) / z if abs(z) > 1e-30 else 1 - mp.euler,
        [-0.5, 0.5],
        18,
    ),
    "_STIRLING": (_stirling, [1e-40, 1 / mp.mpf(7.5) ** 2], 6),
    "_DIGAMMA": (_digamma_tail, [1e-40, 1 / mp.mpf(64)], 6),
}

if __name__ == "__main__":
    for name, (function, interval, terms) in POLYNOMIALS.items():
        found, error = mp.chebyfit(function, interval, terms, error=True, asc=True)
        print(f"{name} = {tuple(map(float, found))}  # off by {float(error):.0e}")

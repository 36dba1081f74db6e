"""Matrices that hold parameters or several relations, and their near misses, for a `Builder`."""

import numpy as np
import pytensor.tensor as pt


def _positive(builder, *shape):
    return 0.1 + builder.floats(*shape, constant=0) ** 2


def _times(builder, n, m):
    """Of the rows and of the columns, with ties."""
    rows, columns = (builder.rng.uniform(0, 9, k).round(1) for k in (n, m))
    if builder.chance(0.5):
        rows, columns = np.sort(rows), np.sort(columns)
    return rows, rows if n == m and builder.chance(0.7) else columns


def risk_sets(builder, n, m):
    rng, constant = builder.rng, builder.chance(0.5)
    given = np.asarray if constant else lambda x: builder.given(x, 0.1)
    rows, columns = _times(builder, n, m)
    t, u, entry = given(rows)[:, None], given(columns), given(columns * rng.random(m))
    same = pt.eq(*builder.key_pair(n, m))
    if constant:
        same = rng.integers(3, size=(n, 1)) == rng.integers(3, size=m)
    mask = builder.choose(
        at_risk=lambda: u >= t,
        strata=lambda: (u >= t) & same,
        strata_multiplied=lambda: same * (t - u > 0),
        keyed_strata=lambda: builder.pick(pt.ge, pt.lt)(*builder.key_pair(n, m)) & same,
        delayed=lambda: (u >= t) & (entry < t),
        delayed_strata=lambda: (u >= t) & (entry < t) & same,
        window=lambda: abs(t - u) < 2,
        others=lambda: same * (1 - pt.eye(n, m)),
        unequal=lambda: pt.neq(*builder.key_pair(n, m)) & same,
    )
    return pt.as_tensor(mask)


def log_sums(builder, n, m, family):
    mask, x = risk_sets(builder, n, m), builder.vector(m) * builder.pick(1, 1, 400)
    sums = builder.choose(
        where=lambda: pt.logsumexp(pt.where(mask, x, -np.inf), axis=1),
        where_not=lambda: pt.logsumexp(pt.where(pt.eq(mask, 0), -np.inf, x), axis=1),
        by_column=lambda: pt.logsumexp(pt.where(mask.T, x[:, None], -np.inf), axis=0),
        offsets=lambda: pt.logsumexp(x + pt.where(mask, 0, -np.inf), axis=1),
        log_mask=lambda: pt.logsumexp(x + pt.log(mask), axis=1),
        by_hand=lambda: pt.log(pt.exp(pt.where(mask, pt.tanh(x), -np.inf)).sum(1)),
        floored=lambda: pt.logsumexp(pt.where(mask, x, -3), axis=1),
    )
    return pt.maximum(sums, -2000) if builder.chance(0.8) else sums


def decays(builder, n, m):
    rate, (rows, columns) = _positive(builder), _times(builder, n, m)
    if builder.chance(0.4):
        rows, columns = builder.given(rows, 0), builder.given(columns, 0)
    gaps, rate = rows[:, None] - columns, pt.minimum(rate, 2)
    return builder.choose(
        hawkes=lambda: pt.where(gaps > 0, rate * pt.exp(-rate * gaps), 0),
        inclusive=lambda: pt.exp(-gaps * rate) * (rows[:, None] >= columns),
        future=lambda: pt.where(gaps >= 0, 0, pt.exp(gaps / (1 + rate))),
        growing=lambda: pt.where(gaps < 0, pt.exp(-gaps * rate / 9), 0),
        powers=lambda: (rate / 2) ** gaps * (gaps > 0),
        weighted=lambda: pt.where(gaps > 0, gaps * pt.exp(-rate * gaps), 0),
        series=lambda: pt.where((gaps > 0) & pt.eq(*builder.key_pair(n, m)), pt.exp(-gaps), 0),
        two_rates=lambda: pt.where(gaps > 0, pt.exp(-rate * gaps) - pt.exp(-gaps), 0),
        by_position=lambda: pt.tril(pt.exp(-rate * abs(gaps))),
        both_sides=lambda: pt.exp(-rate * abs(gaps)),
    )


def lags(builder, n, m):
    arange, step = builder.pick(np.arange, pt.arange), builder.pick(1, 1, 1, 2)
    lag = arange(n)[:, None] - step * arange(m) + builder.pick(0, 0, 3)
    keep, weights = pt.sigmoid(builder.floats(constant=0)), builder.floats(9)
    return builder.choose(
        adstock=lambda: pt.tril(keep ** abs(lag), builder.pick(0, -1, 2)),
        alternating=lambda: pt.triu((-keep) ** abs(lag)),
        truncated=lambda: keep ** abs(lag) * ((lag >= 0) & (lag < 13)),
        delayed_adstock=lambda: pt.tril(keep ** ((lag - weights[0]) ** 2 / 99)),
        by_lag=lambda: pt.where((lag >= 0) & (lag < 9), weights[lag.clip(0, 8)], 0),
        clipped=lambda: weights[lag.clip(-4, 4)],
        circulant=lambda: weights[lag % 9],
        smoother=lambda: 1 / (1 + keep * lag**2),
    )


def sparse_sums(builder, n, m):
    rng, weight, rows = builder.rng, builder.floats(), pt.arange(n)
    home, away = builder.labels(n, m), builder.labels(n, m)
    neighbours = 1.0 * (rng.random((n, m)) < 0.02)
    edges = np.nonzero(neighbours)
    levels = [pt.eq(labels[:, None], pt.arange(m)) for labels in (home, away)]
    return builder.choose(
        precision=lambda: _positive(builder) * (3 * np.eye(n, m) - weight * neighbours),
        leroux=lambda: weight * (np.eye(n, m) - neighbours) + (1 - weight) * pt.eye(n, m),
        diagonal=lambda: pt.diag(builder.vector(n)) if n == m else weight * neighbours,
        games=lambda: pt.eye(m)[home] - pt.eye(m)[away],
        games_by_eq=lambda: levels[0].astype(builder.pick("int8", "uint8", "bool")) + levels[1],
        games_set=lambda: pt.zeros((n, m))[rows, home].set(1)[rows, away].set(-1),
        games_inc=lambda: pt.zeros((n, m))[rows, home].set(builder.vector(n))[rows, away].inc(-1),
        edge_list=lambda: pt.zeros((n, m))[edges].set(builder.floats(len(edges[0]))),
        edges_twice=lambda: pt.zeros((n, m))[edges].inc(weight)[edges].set(2),
    )


def count_table(builder, n, m, family):
    rng = builder.rng
    counts = rng.integers(1, 4, (n, m)) * (rng.random((n, m)) < builder.pick(0.03, 0.03, 0.5))
    exposure = rng.random((n, m)) * (builder.chance(0.5) | (counts > 0) | np.tri(n, m, dtype=bool))
    a, b = builder.vector(n)[:, None], builder.vector(m)
    rate = builder.choose(
        outer=lambda: exposure * pt.outer(pt.exp(a), pt.exp(b)),
        log_link=lambda: exposure * pt.exp(a + b),
        offset=lambda: pt.exp(np.log(exposure + 1e-9) + a + b),
        signed=lambda: exposure * a * b,
        additive=lambda: exposure * (a**2 + b**2),
    )
    terms = builder.choose(
        poisson=lambda: pt.where(counts > 0, counts * pt.log(rate), 0) - rate,
        guarded=lambda: pt.where(pt.eq(rate, 0) & (counts == 0), 0, counts * pt.log(rate) - rate),
        checked=lambda: pt.where((rate >= 0).all(), counts * pt.sin(rate) - rate, -np.inf),
    )
    return builder.choose(
        by_row=lambda: terms.sum(1),
        whole=lambda: terms.sum() / (1 + n) + pt.zeros(n),
    )

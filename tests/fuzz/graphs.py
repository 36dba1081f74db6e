"""Random graphs that mix and nest the spellings of every family, with their near misses."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.ifelse import ifelse
from pytensor.tensor.extra_ops import to_one_hot

import pytensor_fastpath as fastpath
from tests.fuzz import extremes, structures

FAMILIES = ("products", "cumulative", "strides", "pairwise", "joins", "loops", "gaussian")
LENGTHS = (0, 1, 2, 3, 9, 17, 17, 33, 70, 70, 150, 170)
LOPSIDED = ((1, 700), (2, 700), (5, 400), (700, 3), (400, 12), (400, 400))
WHOLE = ("int64", "int32", "int16", "int8", "uint8", "uint32", "uint64")


@dataclass
class Case:
    values: dict
    outputs: list
    story: list  # the choices that made it
    seed: int
    is_extreme: bool = False  # its result is right only if stock's stabilising rewrites apply

    def __repr__(self):
        return f"Case(seed={self.seed}, {' '.join(map(str, self.story))})"


def scan(*arguments, **options):
    return pytensor.scan(*arguments, **options, return_updates=False)


def polarization(x, y):
    norms = pt.sqr(x).sum(1)[:, None] + pt.sqr(y).sum(1)[None]
    return 1 + pt.clip(-2 * (x @ y.T) + norms, 0, np.inf)


class Builder:
    most_steps, has_oddities = 9, True

    def __init__(self, seed, families, static=None):
        # Apart from the data's, so that a seed gives one graph at any sizes.
        self.choices, self.rng = np.random.default_rng(seed).spawn(2)
        self.families, self.features = families, None
        self.values, self.story, self.vectors, self.matrices = {}, [], {}, {}
        self.static = self.pick(True, True, False) if static is None else static
        self.dtypes = self.pick(*[["float64"]] * 4, ["float32"], ["float64", "float32"])
        self.non_finite, self.faulty = self.chance(0.12), self.chance(0.08)

    def pick(self, *options):
        return options[self.choices.integers(len(options))]

    def chance(self, probability):
        return self.choices.random() < probability

    def choose(self, **options):
        name = self.pick(*options)
        self.story.append(name)
        return options[name]()

    # Inputs

    def given(self, value, constant=0.2):
        if self.chance(constant):
            return pt.constant(value)
        layout = self.pick("C", "C", "F", "reversed", "stepped") if value.ndim else "C"
        layout = "broadcast" if value.ndim and self.chance(0.04) else layout
        if layout == "F":
            value = np.asfortranarray(value)
        elif layout == "reversed":
            value = np.flip(np.flip(value, 0).copy(), 0)
        elif layout == "stepped":
            value = np.repeat(value, 2, -1)[..., ::2]
        elif layout == "broadcast":
            value = np.broadcast_to(value[:1], value.shape)
        shape = value.shape if self.static else (None,) * value.ndim
        self.values[x := pt.tensor(dtype=value.dtype.name, shape=shape)] = value
        return x

    def floats(self, *shape, constant=0.1):
        if shape and self.faulty and not self.static and self.chance(0.15):
            shape, constant = (shape[0] + 2, *shape[1:]), 0
        value = np.asarray(self.rng.normal(size=shape), self.pick(*self.dtypes))
        if self.non_finite and value.size and self.chance(0.4):
            value.flat[self.rng.integers(value.size)] = self.pick(np.inf, -np.inf, np.nan, 0)
        return self.given(value, constant)

    def labels(self, n, k, constant=0.3):
        value = self.rng.integers(max(k, 1), size=n)
        if n and self.chance(0.3):
            value[0] = k if self.faulty else -1
        return self.given(value.astype(self.pick("int64", "int32", "int16")), constant)

    def keys(self, n, dtype, constant):
        value = self.rng.integers(-3 * (dtype[0] != "u"), 25, size=n).astype(dtype)
        if dtype in ("int64", "uint64") and self.chance(0.3):
            value *= 2**55 + 1
        if dtype[0] == "f" and n and self.non_finite:
            value[0] = self.pick(np.nan, np.inf, -0.0)
        return self.given(value, constant)

    def key_pair(self, n, m):
        dtype, constant = self.pick(*WHOLE, "int64", "float64", "float32"), self.pick(0, 0, 1, 0.5)
        other = self.pick("int32", "float64") if self.chance(0.15) and dtype != "uint64" else dtype
        return self.keys(n, dtype, constant)[:, None], self.keys(m, other, constant)[None]

    def vector(self, n):
        if self.vectors.get(n) and self.chance(0.7):
            return self.pick(*self.vectors[n])
        return self.floats(n)

    # Matrices

    def one_hot(self, n, m):
        return self.choose(
            eye=lambda: pt.eye(m)[self.labels(n, m)],
            dropped=lambda: pt.eye(m + 1)[self.labels(n, m + 1)][:, 1:],
            eq=lambda: pt.eq(self.labels(n, m)[:, None], pt.arange(m)),
            shifted=lambda: pt.eq(self.labels(n, m)[:, None], pt.arange(1, m + 1)),
            spaced=lambda: pt.eq(self.labels(n, m)[:, None], pt.arange(0, 2 * m, 2)),
            to_one_hot=lambda: to_one_hot(self.labels(n, m), m),
            mutable=lambda: self.given(self.rng.random((n, m)) < 0.2, 0),
        )

    def design(self, n, m):
        rng = self.rng
        dummies = (rng.integers(max(m, 1), size=(n, 1)) == np.arange(m)) * 1.0
        matrix = self.choose(
            dummies=lambda: dummies.astype(self.pick("bool", "int8", "float32", "float64")),
            slopes=lambda: dummies * rng.normal(size=(n, 1)),
            centred=lambda: dummies - dummies.sum(0) / max(n, 1),
            mixed=lambda: np.where(np.arange(m) < 2, rng.normal(size=(n, m)), dummies),
            tensor=lambda: (
                (rng.normal(size=(n, m // 20 + 1, 1)) * rng.normal(size=(n, 1, 20)))
                .reshape(n, 20 * (m // 20 + 1))[:, :m]
                .copy()
            ),
            sparse=lambda: rng.normal(size=(n, m)) * (rng.random((n, m)) < 0.02),
        )
        return pt.constant(matrix)

    def staircase(self, n, m):
        shift = self.pick(0, -1, 2)
        return self.choose(
            tril=lambda: pt.tril(pt.ones((n, m)), shift),
            triu=lambda: pt.triu(pt.ones((n, m), "int8"), shift),
            folded=lambda: pt.constant(np.tri(n, m, shift)[self.rng.permutation(n)]),
            compared=lambda: self.pick(pt.ge, pt.gt, pt.le, pt.lt)(*self.key_pair(n, m)),
            band=lambda: pt.constant(np.tri(n, m, 3) - np.tri(n, m, -3)),
        )

    def pairs(self, n, m):
        d = self.pick(0, 1, 2, 3, 3, 8, 20, 20 if n * m > 3000 else 150)
        d = d if self.features is None else self.features
        constant = self.pick(0, 0, 0.3, 1)
        x = self.floats(n, d, constant=constant)
        y = x if n == m and self.chance(0.7) else self.floats(m, d, constant=constant)
        gaps, scale = x[:, None] - y[None], lambda *shape: 1 + self.floats(*shape) ** 2
        base = self.choose(
            squares=lambda: (gaps**2).sum(-1),
            scaled=lambda: ((gaps / scale(d)) ** 2).mean(-1) if d else gaps.sum(-1),
            by_row=lambda: (gaps * gaps / scale(n)[:, None, None]).sum(2),
            root=lambda: pt.sqrt((gaps**2).sum(-1)),
            manhattan=lambda: abs(gaps).sum(-1),
            products=lambda: ((x[:, None] * y[None]) ** 2).sum(-1),
            einsum=lambda: pt.einsum("ijk,ijk->ij", gaps, gaps),
            sqdist=lambda: fastpath.sqdist(x, y),
            gp=lambda: polarization(x, y),
            transformed=lambda: (self.pick(pt.matmul, pt.dot)(gaps, self.floats(d, 2)) ** 2).sum(
                -1
            ),
            quadratic=lambda: pt.einsum("ijk,kl,ijl->ij", gaps, self.floats(d, d), gaps) ** 2,
            indexed=lambda: abs(gaps[:, :, 0] * gaps[..., -1]),
            from_numpy=lambda: ((self.numpy_gaps(n, m, d) / scale(d)) ** 2).sum(-1),
            batched=lambda: self.batch_of_pairs(n, m, d),
            line=lambda: (self.vector(n)[:, None] - self.vector(m)) ** 2,
        )
        return self.choose(
            plain=lambda: base / 10,
            gaussian=lambda: pt.exp(-base / scale()),
            inverse=lambda: (base + self.pick(0, 1)) ** self.pick(-1, -0.5) / 100,
            logistic=lambda: pt.sigmoid(base - self.vector(m)) * self.vector(n)[:, None],
            waves=lambda: pt.sin(base) + pt.log1p(base),
            stored=lambda: pt.softplus(base) * self.floats(n, m),
        )

    def numpy_gaps(self, n, m, d):
        gaps = self.rng.normal(size=(n, 1, d)) - self.rng.normal(size=(m, d))
        if gaps.size and self.chance(0.15):
            gaps[-1, -1, -1] += 1e-3
        return pt.constant(self.pick(np.positive, np.negative, np.abs, np.square)(gaps))

    def batch_of_pairs(self, n, m, d):
        length = self.pick(0, 1, 2, 3)
        x, y = self.floats(length, n, d), self.floats(length, m, d)
        squares = ((x[:, :, None] - (y[:, None] if self.chance(0.6) else y.sum(0))) ** 2).sum(-1)
        return self.choose(
            over_batch=lambda: squares.sum(0),
            by_set=lambda: pt.outer(pt.exp(-squares).sum((0, 2)), (1 + squares).min(1).sum(0)),
        )

    def mask(self, n, m):
        return self.choose(
            steps=lambda: self.staircase(n, m),
            equal=lambda: pt.eq(*self.key_pair(n, m)),
            equal_twice=lambda: pt.eq(*self.key_pair(n, m)) & pt.eq(*self.key_pair(n, m)),
            hollow=lambda: 1 - pt.eye(n, m),
            random=lambda: self.given(self.rng.random((n, m)) < 0.5, 0.5),
        )

    def matrix(self, n, m, family, depth=2):
        if self.matrices.get((n, m)) and self.chance(0.3):
            return self.pick(*self.matrices[n, m])
        if depth and self.chance(0.45):
            inner = lambda: self.matrix(n, m, family, depth - 1)  # noqa: E731
            return self.choose(
                T=lambda: self.matrix(m, n, family, depth - 1).T,
                cast=lambda: inner().astype(self.dtypes[0]),
                rows=lambda: inner() * self.vector(n)[:, None],
                columns=lambda: inner() / (2 + self.floats(m) ** 2),
                masked=lambda: inner() * self.mask(n, m),
                hidden=lambda: pt.where(self.mask(n, m), inner(), self.pick(0, 0, 1)),
                tril=lambda: pt.tril(inner(), -1),
                added=lambda: inner() + self.matrix(n, m, self.pick(*self.families), 0),
            )
        sums, risk_sets, decays, lags = (
            partial(maker, self)
            for maker in (
                structures.sparse_sums,
                structures.risk_sets,
                structures.decays,
                structures.lags,
            )
        )
        found = {
            "products": lambda: self.pick(self.one_hot, self.design, sums)(n, m),
            "cumulative": lambda: self.pick(*[self.staircase] * 2, risk_sets, decays, lags)(n, m),
            "pairwise": lambda: self.pairs(n, m),
            "joins": lambda: self.pick(pt.eq, pt.eq, pt.eq, pt.neq)(*self.key_pair(n, m)),
        }.get(family, lambda: self.floats(n, m)[:: self.pick(1, -1), :: self.pick(1, -1)])()
        self.matrices.setdefault((n, m), []).append(found)
        return found

    # Each of these gives a vector of length n.

    def product(self, n, m, family):
        A, x = self.matrix(n, m, family), self.vector(m)
        if self.chance(0.15):
            x = self.keys(m, self.pick(*WHOLE, "bool", "bool"), 0)
        return self.choose(
            dot=lambda: pt.dot(A, x),
            matmul=lambda: A @ x,
            left=lambda: x @ A.T,
            wide=lambda: (A @ self.floats(m, 3)).sum(1),
            batch=lambda: pt.tanh(A @ self.floats(2, m, 2)).sum((0, 2)),
            multiplied=lambda: (A * x).sum(1),
            selected=lambda: pt.where(A > 0.5, x, 0).sum(1),
            einsum=lambda: pt.einsum("ij,j->i", A, x),
            total=lambda: (A * x).sum() * self.vector(n),
        )

    def tokens(self, n, m, family):
        labels = self.given(self.rng.integers(max(m, 1), size=(n, 2)))
        return pt.tanh(pt.eye(m)[labels] @ self.floats(m, 3)).sum((1, 2))

    def reduction(self, n, m, family):
        A = self.matrix(n, m, family).astype(self.dtypes[0]) + self.floats(m) / 7
        i, j = np.triu_indices(n, 1, m)
        return self.choose(
            sum=lambda: A.sum(1),
            max=lambda: A.max(1),
            min=lambda: A.T.min(0),
            nearest=lambda: self.nearest(n, m),
            logsumexp=lambda: pt.logsumexp(A, axis=1),
            softmax=lambda: pt.special.softmax(A, axis=0) @ self.vector(m),
            triangle=lambda: pt.sin(A[i, j] + self.floats(len(i))).sum() * self.vector(n),
        )

    def nearest(self, n, m):
        """Whole coordinates, so that there are ties and rounding decides none."""
        x, y = (self.given(self.rng.integers(9, size=(k, 2)) * 1.0) for k in (n, m))
        squares = ((x[:, None] - y) ** 2).sum(-1)
        return self.vector(m)[squares.argmin(1) if self.chance(0.5) else (-squares).T.argmax(0)]

    def process(self, n, m, family):
        """A kernel of constant points, through its Cholesky factor."""
        times = self.choose(
            grid=lambda: np.linspace(0, 9, n),
            gaps=lambda: np.sort(self.rng.permutation(n + 5)[:n]) / 4,
            repeated=lambda: np.arange(n) // 2 / 3,
            scattered=lambda: self.rng.normal(size=n),
        )
        r = abs(times[:, None] - times) / (1 + self.floats(constant=0) ** 2)
        kernel = self.choose(
            matern=lambda: (1 + r) * pt.exp(-r),
            rational=lambda: (1 + r**2) ** -(1 + self.floats() ** 2),
            tent=lambda: pt.where(r < 1.1, 1 - r / 1.1, 0),
            seasonal=lambda: pt.exp(-(pt.sin(r) ** 2)) + pt.exp(-(r**2)),
            uneven=lambda: pt.exp(-r) * np.outer(np.cos(times), np.cos(times)),
        )
        noise = 1 + (self.vector(n) if self.chance(0.3) else self.floats()) ** 2
        if self.dtypes == ["float64"] and self.chance(0.3):  # as little as `pm.gp` adds
            noise = 1e-6 * noise
        is_lower = self.chance(0.8)
        factor = pt.linalg.cholesky(kernel + noise * pt.eye(n), lower=is_lower)
        y = self.vector(n)
        solved = pt.linalg.solve_triangular(factor, y, lower=is_lower)
        return self.choose(
            density=lambda: ((solved**2).sum() / 2 + pt.log(pt.diag(factor)).sum()) * y / (1 + n),
            whitened=lambda: solved,
            latent=lambda: factor @ y,
        )

    def join(self, n, m, family):
        mask, u, v = pt.eq(*self.key_pair(n, m)), self.vector(n), self.vector(m)
        while self.chance(0.25):
            mask &= pt.eq(*self.key_pair(n, m))
        return self.choose(
            count=lambda: mask.sum(1) * u,
            rank=lambda: self.pick(pt.ge, pt.lt)(*self.key_pair(n, m)).sum(1) * u,
            any=lambda: mask.any(1) * u + mask.any(0).sum(),
            index=lambda: u * pt.sin((u[:, None] - v)[mask]).cumsum().sum() / (1 + n * m),
            nonzero=lambda: u * (v[mask.nonzero()[1]].cumsum() * mask.nonzero()[0]).sum() / 1e6,
        )

    def running(self, n, m, family):
        x = self.vector(n)
        return self.choose(
            cumsum=lambda: x.cumsum(),
            reverse=lambda: pt.exp(x[::-1] / 9).cumsum()[::-1],
            nested=lambda: (x[::-1].cumsum() * self.vector(n)).cumsum()[::-1] / (1 + n),
            cumprod=lambda: pt.tanh(3 * x).cumprod(),
            axis=lambda: self.floats(n, m)[:, ::-1].cumsum(self.pick(0, 1))[::-1] @ self.vector(m),
            whole=lambda: self.keys(n, self.pick("int64", "int32"), 0)[::-1].cumsum()[::-1] % 7 * x,
        )

    def lookup(self, n):
        """A step that indexes a table by what it makes of its own data."""
        table, scale, fixed = self.floats(4, n, 3), self.floats(), np.array([[2], [0], [2]])
        read = self.choose(
            row=lambda: lambda g: table[g][:, 0],
            apart=lambda: lambda g: table[g, :, g],
            last=lambda: lambda g: table[1:, :, g].sum(0),
            many=lambda: lambda g: table[pt.stack([g, -g, g])].sum((0, 2)),
            mixed=lambda: lambda g: table[pt.stack([g, 1]), :, fixed].sum((0, 1)),
            scaled=lambda: lambda g: (pt.exp(table / 3) * scale).T[g, :, 2],
            sliced=lambda: lambda g: (table * g)[g, :, 1:][:, g % 2],
            sliced_apart=lambda: lambda g: (table + g)[1:, :, pt.stack([g, 0])].sum((0, 2)),
            same=lambda: lambda g: table[3, :, 1] * g,
            written=lambda: lambda g: table[g, :, 1].set(scale).sum((0, 2)),
        )
        return lambda x, t: pt.sin(read((t > 0).astype("int64") - 2 * (t < -0.5)) * x)

    def loop(self, n, m, family):
        X, y, w = self.floats(m, n), self.vector(m), self.vector(n)
        step = self.choose(
            rows=lambda: lambda x, t: pt.sin(x * w) * t,
            inner=lambda: lambda x, t: pt.tanh(x @ w + t) * x,
            outer=lambda: lambda x, t: pt.outer(x, w + t).sum(0),
            fixed=lambda: lambda x, t: w**2,
            nested=lambda: lambda x, t: scan(lambda a: pt.cos(a * t), [x[:3]]).sum() * w,
            branch=lambda: lambda x, t: ifelse(x.sum() > 0, x * w, x - t),
            looked_up=lambda: self.lookup(n),
            squares=lambda: lambda x, t: ((w - x) ** 2).sum() * w,
            looked_up_twice=lambda: partial(
                lambda f, g, x, t: f(x, t) * g(x, t), self.lookup(n), self.lookup(n)
            ),
        )
        options = self.pick({}, {}, {"go_backwards": True}, {"n_steps": (m + 1) // 2})
        start = w.astype("float64")
        return self.choose(
            summed=lambda: scan(step, [X, y], **options).sum(0),
            mean=lambda: scan(step, [X, y], **options).mean(0),
            stacked=lambda: scan(step, [X, y], **options).cumsum(0).sum(0) / m,
            carried=lambda: scan(lambda x, t, s: s + step(x, t), [X, y], [start], **options)[-1],
            decaying=lambda: scan(lambda x, t, s: s / 2 + step(x, t), [X, y], [start])[-1],
            trace=lambda: scan(lambda x, t, s: s - step(x, t), [X, y], [start]).mean(0),
            map_sum=lambda: fastpath.map_sum(lambda row: step(*row), (X, y)),
        )

    def exotic(self, n, m, family):
        """Dtypes that have no kernel."""
        x = self.given(np.asarray(self.rng.normal(size=m) * (1 + 2j)), 0)
        A = self.matrix(n, m, family)
        result = self.choose(
            complex_dot=lambda: pt.dot(A, x),
            complex_sum=lambda: (A * x).sum(1),
            complex_cumsum=lambda: pt.dot(A, x[::-1].cumsum()[::-1]),
            half=lambda: pt.dot(A.astype("float16"), self.vector(m)),
        )
        return abs(result)

    def deep(self, n, m, family):
        """Each step reads the one before twice, so a walk that forgets its way never ends."""
        u, rate = pt.tanh(self.matrix(n, m, family, 0).astype(self.dtypes[0])), self.floats() / 50
        step = self.choose(
            euler=lambda: lambda u: u + rate * u * (1 - u),
            residual=lambda: lambda u: u + pt.tanh(u * rate),
            masked=lambda: lambda u: (u * pt.tri(n, m, self.pick(0, 1, 2, 3)) + u) / 2,
        )
        for _ in range(self.pick(25, 40)):
            u = step(u)
        return u.sum(1)

    def stage(self, n, m):
        family = self.pick(*self.families)
        self.story.append(f"| {family} {n}x{m}")
        makers = {
            "products": [self.product] * 8 + [self.tokens, partial(structures.count_table, self)],
            "cumulative": [self.product] * 4
            + [self.running] * 2
            + [partial(structures.log_sums, self)],
            "pairwise": [self.product, self.reduction],
            "joins": [self.product, self.join],
            "loops": [self.loop],
            "gaussian": [self.process],
        }.get(family, [self.product])
        if family == "loops":  # stock gives no steps the wrong shape, and interprets each step
            m = min(max(m, 1), self.most_steps)
        if family == "gaussian" and n > 700:  # its covariance would not fit in memory
            makers = [self.product]
        if self.has_oddities and self.chance(0.04):
            makers = [self.exotic, self.deep]
        result = self.pick(*makers)(n, m, family).astype(self.pick(*self.dtypes))
        self.vectors.setdefault(n, []).append(result / (1 + m))
        return result


def build(seed, families=FAMILIES, static=None):
    """The case for a seed, or None if PyTensor itself refuses to build it."""
    builder = Builder(seed, families, static)
    if builder.chance(0.12) and (places := [f for f in families if f in extremes.PLACES]):
        values, outputs = extremes.build(builder, builder.pick(*places))
        return Case(values, outputs, builder.story, seed, is_extreme=True)
    n = builder.pick(*LENGTHS)
    m = n if builder.chance(0.35) else builder.pick(*LENGTHS)
    n, m = builder.pick(*LOPSIDED) if builder.chance(0.12) else (n, m)
    return finished(builder, seed, n, m, builder.pick(1, 1, 2, 3))


def finished(builder, seed, n, m, stages):
    try:
        results = [builder.stage(*(n, m)[:: (-1) ** k]) for k in range(stages)]
        outputs = results if builder.chance(0.3) else results[-1:]
        if builder.chance(0.7):
            wrt = [x for x in builder.values if x.dtype.startswith("float")]
            cost = pt.sqrt(1 + outputs[-1] ** 2).sum()
            gradients = pt.grad(cost, wrt, disconnected_inputs="ignore", return_disconnected="none")
            outputs = outputs + [x for x in gradients if x is not None][:3]
        if builder.chance(0.2):  # a node may then have results that nothing uses
            outputs = [builder.pick(*outputs)]
    except (ValueError, TypeError, IndexError, NotImplementedError, AssertionError):
        return None
    return Case(builder.values, outputs, builder.story, seed)

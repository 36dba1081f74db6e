"""Seeded random PyMC models: a few likelihoods over random predictors, links and priors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms

ROWS = (1, 2, 3, 7, 8, 9, 17, 33, 64, 130, 256, 300, 515, 1000, 2049, 5000)
TRIALS = 12


class Family(NamedTuple):
    """A distribution, its support, and the domain or the fixed value of each parameter."""

    distribution: Callable
    support: str
    parameters: dict
    iterates: bool = False  # in the gradient of its `logcdf`, which is slow to interpret


def _family(name, support, iterates=False, **parameters):
    return Family(getattr(pm, name), support, parameters, iterates)


R, P, U = "real", "positive", "unit"
FAMILIES = [
    *(_family(name, R, mu=R, sigma=P) for name in ("Normal", "Normal", "Normal", "Moyal")),
    _family("Normal", R, mu=R, tau=P),
    _family("StudentT", R, True, nu=P, mu=R, sigma=P),
    _family("SkewStudentT", R, True, a=P, b=P, mu=R, sigma=P),
    _family("SkewNormal", R, mu=R, sigma=P, alpha=R),
    _family("Cauchy", R, alpha=R, beta=P),
    _family("Laplace", R, mu=R, b=P),
    _family("AsymmetricLaplace", R, mu=R, b=P, kappa=P),
    _family("Logistic", R, mu=R, s=P),
    _family("Gumbel", R, mu=R, beta=P),
    _family("ExGaussian", R, mu=R, sigma=P, nu=P),
    _family("VonMises", U, mu=R, kappa=P),
    _family("TruncatedNormal", P, mu=R, sigma=P, lower=0.0),
    _family("TruncatedNormal", U, mu=R, sigma=P, lower=0.0, upper=1.0),
    _family("HalfNormal", P, sigma=P),
    _family("HalfCauchy", P, beta=P),
    _family("HalfStudentT", P, True, nu=P, sigma=P),
    _family("Exponential", P, lam=P),
    _family("Gamma", P, True, alpha=P, beta=P),
    _family("Gamma", P, True, mu=P, sigma=P),
    _family("InverseGamma", P, True, alpha=P, beta=P),
    _family("ChiSquared", P, True, nu=P),
    _family("LogNormal", P, mu=R, sigma=P),
    _family("Weibull", P, alpha=P, beta=P),
    _family("Wald", P, mu=P, lam=P),
    _family("Rice", P, nu=P, sigma=P),
    _family("Pareto", P, alpha=P, m=1e-6),
    _family("Beta", U, True, alpha=P, beta=P),
    _family("Kumaraswamy", U, a=P, b=P),
    _family("LogitNormal", U, mu=R, sigma=P),
    _family("Triangular", U, lower=0.0, c=U, upper=1.0),
    _family("Uniform", U, lower=-1.0, upper=P),
    *(_family("Bernoulli", "binary", **given) for given in ({"p": U}, {"logit_p": R}) * 2),
    _family("Binomial", "count", True, n=TRIALS, p=U),
    _family("Binomial", "count", True, n=TRIALS, logit_p=R),
    _family("BetaBinomial", "count", True, n=TRIALS, alpha=P, beta=P),
    *(_family("Poisson", "count", True, mu=P),) * 2,
    _family("NegativeBinomial", "count", True, mu=P, alpha=P),
    _family("NegativeBinomial", "count", True, n=P, p=U),
    _family("Geometric", "natural", p=U),
    _family("DiscreteWeibull", "count", q=U, beta=P),
]
INFLATED = [
    _family("ZeroInflatedPoisson", "count", psi=U, mu=P),
    _family("ZeroInflatedBinomial", "count", psi=U, n=TRIALS, p=U),
    _family("ZeroInflatedNegativeBinomial", "count", psi=U, mu=P, alpha=P),
    _family("HurdlePoisson", "count", True, psi=U, mu=P),
    _family("HurdleNegativeBinomial", "count", True, psi=U, mu=P, alpha=P),
    _family("HurdleGamma", "positive or zero", True, psi=U, alpha=P, beta=P),
    _family("HurdleLogNormal", "positive or zero", psi=U, mu=R, sigma=P),
]
SUPPORTS = {
    R: lambda rng, n: rng.standard_t(5, n),
    P: lambda rng, n: rng.gamma(2, 0.7, n) + 0.06,
    U: lambda rng, n: rng.uniform(0.06, 0.94, n),
    "positive or zero": lambda rng, n: (rng.gamma(2, 0.7, n) + 0.06) * rng.integers(2, size=n),
    "binary": lambda rng, n: rng.integers(2, size=n),
    "count": lambda rng, n: np.minimum(rng.poisson(2, n), TRIALS),
    "natural": lambda rng, n: rng.geometric(0.4, n),
}
LINKS = {
    R: {"identity": lambda x: x, "tanh": lambda x: 3 * pt.tanh(x), "same": lambda x: x},
    P: {
        "log": pt.exp,
        "log of half": lambda x: pt.exp(x / 2),
        "softplus": pt.softplus,
        "square": lambda x: 0.1 + x**2,
        "root": lambda x: pt.sqrt(0.5 + x * x),
        "unchecked": lambda x: 4 + x,  # which may fail a parameter check
    },
    U: {
        "logit": pm.math.sigmoid,
        "spelled logit": lambda x: 1 / (1 + pt.exp(-x)),
        "probit": pm.math.invprobit,
        "cloglog": lambda x: 1 - pt.exp(-pt.exp(x)),
        "guessing": lambda x: 0.2 + 0.7 * pm.math.sigmoid(x),
        "clipped": lambda x: pt.clip(0.5 + x / 4, 0.01, 0.99),
    },
}
PRIORS = {
    R: {"Normal": (0, 2), "Cauchy": (0, 1), "Laplace": (0, 1), "Flat": (), "Uniform": (-3, 3)},
    P: {
        "HalfNormal": (),
        "Gamma": (2, 1),
        "Exponential": (1,),
        "LogNormal": (),
        "HalfCauchy": (1,),
        "HalfFlat": (),
    },
    U: {
        "Beta": (2, 3),
        "Uniform": (),
        "LogitNormal": (),
        "Interpolated": (np.linspace(0, 1, 4), np.array([1.0, 3, 2, 1])),
    },
}


@dataclass
class Builder:
    """Adds variables to the model in context, and notes each choice in `story`."""

    rng: np.random.Generator
    rows: int = 0
    is_coarse: bool = False  # few levels and values, so that rows repeat
    has_data: bool = False  # in `pm.Data`
    story: list = field(default_factory=list)
    names: int = 0

    def pick(self, options):
        options = list(options)
        return options[self.rng.integers(len(options))]

    def noted(self, options):
        self.story.append(name := self.pick(options))
        return options[name]

    def chance(self, probability):
        return self.rng.random() < probability

    def name(self):
        self.names += 1
        return f"v{self.names}"

    def data(self, values):
        return pm.Data(self.name(), values) if self.has_data else values

    def prior(self, domain, *shape):
        name = self.pick(PRIORS[domain])
        return getattr(pm, name)(self.name(), *PRIORS[domain][name], shape=shape)

    def column(self, *shape):
        size = (self.rows, *shape)
        values = self.rng.integers(2, size=size) if self.is_coarse else self.rng.normal(size=size)
        return self.data(np.asarray(values, float, order=self.pick("CCF")))

    def factor(self):
        """Labels, some of which may be unused or count from the end, and their number."""
        levels = self.pick((1, 2, 3, 5) if self.is_coarse else (1, 2, 4, 9, 40, 300))
        labels = self.rng.integers(-levels * self.chance(0.1), levels, size=self.rows)
        labels = np.sort(labels) if self.chance(0.3) else labels
        return self.data(labels.astype(self.pick(("int64", "int64", "int32", "int16")))), levels

    def effects(self, levels):
        options = {
            "fixed": lambda: self.prior(R, levels),
            "centred": lambda: pm.Normal(self.name(), self.prior(R), self.prior(P), shape=levels),
            "non-centred": lambda: self.prior(P) * self.prior(R, levels),
            "zero-sum": lambda: pm.ZeroSumNormal(self.name(), shape=levels + 1)[:levels],
            "summed": lambda: 0.3 * self.prior(R, levels).cumsum(),
            "walk": lambda: self.series(pm.GaussianRandomWalk, levels, mu=0.1),
            "AR": lambda: self.series(pm.AR, levels, rho=self.prior(R, 2)),
            "monotonic": lambda: pm.Dirichlet(self.name(), np.ones(levels + 1)).cumsum()[:-1],
        }
        return self.noted(options)()

    def series(self, process, levels, **parameters):
        options = {"sigma": self.prior(P), "init_dist": pm.Normal.dist(), "shape": levels + 2}
        return process(self.name(), **parameters, **options)[2:]

    def term(self):
        labels, levels = self.factor()
        width = self.pick((1, 2, 3) if self.is_coarse else (1, 2, 4, 7, 20))

        def by_two(combine, *shape):
            others, count = self.factor()
            return combine(
                self.prior(R, levels, *shape)[labels], self.prior(R, count, *shape)[others]
            )

        def cell():
            others, count = self.factor()
            return self.prior(R, levels, min(count, 9))[labels, others % min(count, 9)]

        options = {
            "slope": lambda: self.prior(R) * self.column(),
            "interaction": lambda: self.prior(R) * self.column() * self.column(),
            "product": lambda: pt.dot(self.column(width), self.prior(R, width)) / width,
            "matmul": lambda: self.column(width) @ self.prior(R, width) / width,
            "row sum": lambda: (self.prior(R, width) * self.column(width)).mean(1),
            "effect": lambda: self.effects(levels)[labels],
            "intercepts": lambda: self.prior(R, levels)[labels],
            "varying slope": lambda: self.effects(levels)[labels] * self.column(),
            "slopes": lambda: (self.prior(R, levels, width)[labels] * self.column(width)).mean(-1),
            "a column of effects": lambda: self.prior(R, levels, width)[labels, width - 1],
            "dummies": lambda: pt.eye(levels)[labels] @ self.prior(R, levels),
            "cell": cell,
            "difference": lambda: by_two(pt.sub),
            "factorisation": lambda: by_two(lambda a, b: (a * b).sum(-1), width) / width,
            "changepoint": lambda: pt.switch(self.column() > self.prior(R), self.prior(R), 0.3),
            "decay": lambda: pt.exp(-self.prior(P) * abs(self.column())),
            "latent": lambda: self.prior(R, self.rows),
        }
        return self.noted(options)()

    def predictor(self):
        terms = [self.term() for _ in range(self.pick((1, 1, 2, 3)))]
        total = 0.5 * sum(terms[1:], terms[0]) + (self.prior(R) if self.chance(0.6) else 0)
        return pm.Deterministic(self.name(), total) if self.chance(0.4) else total

    def parameter(self, domain, varies):
        if not isinstance(domain, str):
            return domain
        if varies:
            return self.noted(LINKS[domain])(self.predictor())
        if self.chance(0.3):
            labels, levels = self.factor()
            return self.prior(domain, levels)[labels]
        return self.prior(domain) if self.chance(0.85) else 0.7

    def parameters(self, family):
        self.story.append(family.distribution.__name__)
        free = [name for name, domain in family.parameters.items() if isinstance(domain, str)]
        main = "mu" if "mu" in free and self.chance(0.7) else self.pick(free)
        return {
            name: self.parameter(domain, name == main or self.chance(0.15))
            for name, domain in family.parameters.items()
        }

    def outcome(self, family):
        values = SUPPORTS[family.support](self.rng, self.rows)
        if self.is_coarse and self.chance(0.5):
            values = values.round(1)
        if self.chance(0.05):
            self.story.append("at the edge of the support")
            values[self.rng.integers(self.rows)] = self.pick((0, 1, -1))
        return values

    def observe(self, distribution, values, *arguments, **parameters):
        distribution(self.name(), *arguments, **parameters, observed=self.data(values))

    def columns(self, count):
        """A predictor for each of a few categories."""
        labels, levels = self.factor()
        options = {
            "by product": lambda: self.column(2) @ self.prior(R, 2, count),
            "by group": lambda: self.prior(R, levels, count)[labels],
            "by attribute": lambda: self.prior(R, count) + self.prior(R) * self.column(count),
            "stacked": lambda: pt.stack(
                [np.zeros(self.rows), *(self.prior(R) * self.column() for _ in range(count - 1))], 1
            ),
        }
        return self.noted(options)()

    def cholesky(self, count):
        scales = pm.Exponential.dist(1)
        return pm.LKJCholeskyCov(self.name(), 2, count, scales, store_in_trace=False)[0]

    def family(self, families, takes_cdf):
        family = self.pick(families)
        if takes_cdf and family.iterates:
            self.rows = min(self.rows, 33)
        return family


def plain(b):
    family = b.family(FAMILIES, False)
    b.observe(family.distribution, b.outcome(family), **b.parameters(family))


def inflated(b):
    family = b.family(INFLATED, True)
    b.observe(family.distribution, b.outcome(family), **b.parameters(family))


def _bounded(wrapper, b):
    family = b.family(FAMILIES, True)
    values = b.outcome(family)
    lower, upper = np.quantile(values, [0.15, 0.75], method="nearest")
    upper += lower == upper
    bounds = b.pick(({"lower": lower}, {"upper": upper}, {"lower": lower, "upper": upper}))
    b.story += bounds
    values = np.clip(values, bounds.get("lower"), bounds.get("upper"))
    b.observe(wrapper, values, family.distribution.dist(**b.parameters(family)), **bounds)


def censored(b):
    _bounded(pm.Censored, b)


def truncated(b):
    _bounded(pm.Truncated, b)


def missing(b):
    family = b.family(FAMILIES, False)
    values = b.outcome(family).astype(float)
    values[1:][b.rng.random(b.rows - 1) < 0.2] = np.nan
    family.distribution(b.name(), **b.parameters(family), observed=values)


def mixture(b):
    family, count = b.family(FAMILIES, False), b.pick((2, 3, 5))
    if b.chance(0.2):
        weights = pm.StickBreakingWeights(b.name(), b.prior(P), count - 1)
    elif b.chance(0.6):
        weights = pm.Dirichlet(b.name(), np.ones(count))
    else:
        weights = pm.math.softmax(b.columns(count), axis=-1)
    if count == 2 and b.chance(0.7):
        others = [x for x in FAMILIES if x.support == family.support]
        parts = [x.distribution.dist(**b.parameters(x)) for x in (family, b.pick(others))]
    else:
        b.story.append(family.distribution.__name__)
        domains = family.parameters.items()
        given = {name: b.prior(x, count) if isinstance(x, str) else x for name, x in domains}
        parts = family.distribution.dist(**given)
    b.observe(pm.Mixture, b.outcome(family), weights, parts)


def weighted(b):
    family = b.family(FAMILIES, False)
    density = pm.logp(family.distribution.dist(**b.parameters(family)), b.data(b.outcome(family)))
    pm.Potential(b.name(), density * abs(b.column()))


def categorical(b):
    count = b.pick((2, 3, 4, 9))
    scores, values = b.columns(count), b.rng.integers(count, size=b.rows)
    given = {"logit_p": scores} if b.chance(0.5) else {"p": pm.math.softmax(scores, axis=-1)}
    b.observe(pm.Categorical, values, **given)


def ordinal(b):
    count = b.pick((2, 3, 6))
    if b.chance(0.5):
        start = np.linspace(-1, 1, count)
        cuts = pm.Normal(b.name(), start, transform=transforms.ordered, initval=start)
    else:
        cuts = b.prior(P, count).cumsum() - 2
    distribution = b.noted({"logit": pm.OrderedLogistic, "probit": pm.OrderedProbit})
    values = b.rng.integers(count + 1, size=b.rows)
    b.observe(distribution, values, eta=b.predictor(), cutpoints=cuts, compute_p=False)


def multivariate(b):
    count = b.pick((2, 3, 5))
    scores, shares = b.columns(count), np.ones(count) / count
    counts = b.rng.multinomial(3, shares, b.rows)
    points = b.rng.normal(size=(b.rows, count))

    factor = partial(b.cholesky, count)

    options = {
        "Multinomial": lambda: (counts, {"n": 3, "p": pm.math.softmax(scores, axis=-1)}),
        "DirichletMultinomial": lambda: (counts, {"n": 3, "a": pt.exp(scores)}),
        "Dirichlet": lambda: (b.rng.dirichlet(9 * shares, b.rows), {"a": pt.exp(scores)}),
        "MvNormal": lambda: (points, {"mu": scores, "chol": factor()}),
        "MvStudentT": lambda: (points, {"nu": b.prior(P), "mu": scores, "chol": factor()}),
        "Normal": lambda: (points, {"mu": scores, "sigma": b.prior(P, count)}),
    }
    values, parameters = b.noted(options)()
    name = next(x for x in reversed(b.story) if x in options)
    b.observe(getattr(pm, name), values, **parameters)


def special(b):
    """Those that take arguments of their own kind."""
    counts, points = (SUPPORTS[support](b.rng, b.rows) for support in ("count", R))

    def weights():
        return pm.Dirichlet(b.name(), np.ones(2))

    def beside_poisson(other):
        return pm.Mixture, counts, weights(), [other, pm.Poisson.dist(b.parameter(P, True))]

    def huber(value, mean, scale):
        distance = abs(value - mean) / scale
        return -pt.switch(distance < 1, distance**2 / 2, distance - 0.5) - pt.log(scale)

    def transformed(mean, scale, size):
        return pt.sinh(pm.Normal.dist(mean, scale, size=size))

    def custom(**how):
        return partial(pm.CustomDist, **how), points, b.predictor(), b.prior(P)

    def normal_mixture():
        return pm.NormalMixture, points, weights(), b.columns(2), b.prior(P, 2)

    def ordered_multinomial():
        cuts, values = b.prior(P, 2).cumsum() - 1, b.rng.multinomial(4, [0.3, 0.3, 0.4], b.rows)
        return pm.OrderedMultinomial, values, b.predictor(), cuts, 4

    options = {
        "DiracDelta": lambda: beside_poisson(pm.DiracDelta.dist(0)),
        "DiscreteUniform": lambda: beside_poisson(pm.DiscreteUniform.dist(0, 5)),
        "HyperGeometric": lambda: beside_poisson(pm.HyperGeometric.dist(20, 8, 6)),
        "CustomDist by density": lambda: custom(logp=huber),
        "CustomDist by transform": lambda: custom(dist=transformed),
        "NormalMixture": normal_mixture,
        "OrderedMultinomial": ordered_multinomial,
    }
    b.observe(*b.noted(options)())


def series(b):
    b.rows, count = min(b.rows, 300) + 2, b.pick((2, 3))
    start, starts = pm.Normal.dist(), pm.MvNormal.dist(np.zeros(count), np.eye(count))

    def walk():
        step = pm.StudentT.dist(b.prior(P), mu=b.prior(R), sigma=b.prior(P))
        return {"init_dist": start, "innovation_dist": step}

    def walks(**others):
        return {"mu": b.prior(R, count), "chol": b.cholesky(count), "init_dist": starts, **others}

    def garch():
        shares = {"alpha_1": b.prior(U), "beta_1": b.prior(U)}
        return {"omega": b.prior(P), "initial_vol": b.prior(P), **shares}

    def diffusion():
        return {
            "dt": 0.1,
            "sde_fn": lambda x, rate, scale: (-rate * pt.tanh(x), scale),
            "sde_pars": (b.prior(R), b.prior(P)),
            "init_dist": start,
        }

    options = {
        "AR": lambda: {"rho": b.prior(R, count), "sigma": b.prior(P), "init_dist": start},
        "RandomWalk": walk,
        "MvGaussianRandomWalk": walks,
        "MvStudentTRandomWalk": lambda: walks(nu=b.prior(P)),
        "GARCH11": garch,
        "EulerMaruyama": diffusion,
    }
    b.story.append(name := b.pick(options))
    values = b.rng.normal(size=(b.rows, count) if name.startswith("Mv") else b.rows)
    b.observe(getattr(pm, name), values, **options[name]())


def structured(b):
    """Normal outcomes around effects that are correlated in space, or have a matrix prior."""
    count = b.pick((3, 4, 8))
    ring = np.roll(np.eye(count, dtype=int), 1, 0) + np.roll(np.eye(count, dtype=int), -1, 0)
    unit, zeros = np.eye(count), np.zeros((count, 2))

    def factors():
        return b.cholesky(count), b.cholesky(2)

    def matrix_normal():
        rows, columns = factors()
        return pm.MatrixNormal(b.name(), zeros, rowchol=rows, colchol=columns)

    options = {
        "CAR": lambda: pm.CAR(b.name(), zeros[:, 0], ring, b.prior(U), b.prior(P)),
        "ICAR": lambda: pm.ICAR(b.name(), ring, b.prior(P)),
        "MatrixNormal": matrix_normal,
        "KroneckerNormal": lambda: pm.KroneckerNormal(
            b.name(), zeros.ravel(), chols=factors(), sigma=b.prior(P)
        ),
        "LKJCorr": lambda: pm.LKJCorr(b.name(), n=count, eta=2),
        "Wishart": lambda: pm.Wishart(b.name(), count + 2, unit),
    }
    mean = b.noted(options)().ravel()[b.rng.integers(count, size=b.rows)]
    b.observe(pm.Normal, b.rng.normal(size=b.rows), mean, b.prior(P))


KINDS = {
    kind.__name__: kind
    for kind in (
        *(plain, censored, truncated, missing, mixture),
        *(inflated, weighted, categorical, ordinal, multivariate),
        *(special, series, structured),
    )
}


def build(seed, kinds=KINDS):
    """The model, and its choices in words."""
    b = Builder(np.random.default_rng(seed))
    b.has_data = b.chance(0.2)
    options = [*kinds, *["plain"] * 4 * ("plain" in kinds)]
    with pm.Model() as model:
        for _ in range(b.pick((1, 1, 1, 2))):
            b.rows, b.is_coarse = b.pick(ROWS), b.chance(0.4)
            b.story.append(kind := b.pick(options))
            KINDS[kind](b)
            b.story.append(f"{b.rows} rows")
    return model, ", ".join(b.story + ["pm.Data"] * b.has_data)

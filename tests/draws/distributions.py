"""An example of each distribution in PyMC."""

# ruff: noqa: C408

import numpy as np
import pymc as pm
import pytensor.tensor as pt

GRID = np.linspace(-2, 3, 30)
COVARIANCE = np.array([[2, 0.6, 0], [0.6, 1, -0.3], [0, -0.3, 0.5]])
ROOT, NEIGHBOURS, SHARES = np.linalg.cholesky(COVARIANCE), 1 - np.eye(3), np.array([0.2, 0.3, 0.5])
CUTS = np.array([-1.0, 1])


def start():
    return pm.Normal.dist()


def vector_start():
    return pm.MvNormal.dist(np.zeros(3), COVARIANCE)


# Each function takes a parameter between 0 and 1, and returns a distribution's arguments.
ARGUMENTS = {
    **dict.fromkeys(
        (
            *("Bernoulli", "ChiSquared", "DiracDelta", "Exponential", "Geometric", "HalfCauchy"),
            *("HalfNormal", "Poisson"),
        ),
        lambda x: dict(args=[x]),
    ),
    **dict.fromkeys(
        (
            *("Beta", "Cauchy", "DiscreteWeibull", "Gamma", "Gumbel", "HalfStudentT"),
            *("HurdlePoisson", "InverseGamma", "Kumaraswamy", "Laplace", "Logistic"),
            *("LogitNormal", "LogNormal", "Lognormal", "Moyal", "NegativeBinomial", "Normal"),
            *("Pareto", "PolyaGamma", "Rice", "StudentT", "Uniform", "VonMises", "Wald"),
            *("Weibull", "ZeroInflatedPoisson"),
        ),
        lambda x: dict(args=[x, 2.0]),
    ),
    **dict.fromkeys(
        (
            *("HurdleGamma", "HurdleLogNormal", "HurdleNegativeBinomial"),
            "ZeroInflatedNegativeBinomial",
        ),
        lambda x: dict(args=[x, 2.0, 3.0]),
    ),
    "AR": lambda x: dict(rho=pt.stack([x, -0.2]), init_dist=start(), steps=60),
    "AsymmetricLaplace": lambda x: dict(kappa=x, mu=1, b=2),
    "BetaBinomial": lambda x: dict(n=9, alpha=x, beta=2),
    "Binomial": lambda x: dict(n=9, p=x),
    "CAR": lambda x: dict(mu=np.zeros(3), W=NEIGHBOURS, alpha=x, tau=2),
    "Categorical": lambda x: dict(logit_p=x * SHARES),
    "Censored": lambda x: dict(args=[pm.Normal.dist(x)], lower=-1, upper=1),
    "Dirichlet": lambda x: dict(a=x + SHARES),
    "DirichletMultinomial": lambda x: dict(n=9, a=x + SHARES),
    "DiscreteUniform": lambda x: dict(lower=x, upper=9),
    "EulerMaruyama": lambda x: dict(
        dt=0.1, sde_fn=lambda y, rate: (-rate * y, 1), sde_pars=[x], init_dist=start(), steps=60
    ),
    "ExGaussian": lambda x: dict(mu=x, sigma=2, nu=3),
    "Flat": lambda x: {},
    "GARCH11": lambda x: dict(omega=x, alpha_1=0.2, beta_1=0.3, initial_vol=1.0, steps=60),
    "GaussianRandomWalk": lambda x: dict(mu=x, init_dist=start(), steps=60),
    "HalfFlat": lambda x: {},
    "HyperGeometric": lambda x: dict(N=30, k=12, n=pt.cast(10 * x, "int64")),
    "ICAR": lambda x: dict(W=NEIGHBOURS, sigma=x),
    "Interpolated": lambda x: dict(x_points=GRID, pdf_points=1 / (1 + GRID**4)),
    "KroneckerNormal": lambda x: dict(mu=np.zeros(9), covs=[x * COVARIANCE, COVARIANCE], sigma=x),
    "LKJCholeskyCov": lambda x: dict(n=3, eta=2, sd_dist=pm.Exponential.dist(x)),
    "LKJCorr": lambda x: dict(n=3, eta=2),
    "MatrixNormal": lambda x: dict(mu=np.zeros((3, 3)), rowchol=x * ROOT, colchol=ROOT),
    "Mixture": lambda x: dict(w=[x, 1 - x], comp_dists=[pm.Normal.dist(x), pm.Laplace.dist(0, 1)]),
    "Multinomial": lambda x: dict(n=9, p=pm.math.softmax(x * SHARES, axis=-1)),
    "MvGaussianRandomWalk": lambda x: dict(
        mu=SHARES, chol=x * ROOT, init_dist=vector_start(), steps=60
    ),
    "MvNormal": lambda x: dict(mu=SHARES, cov=x * COVARIANCE),
    "MvStudentT": lambda x: dict(nu=4, mu=SHARES, scale=x * COVARIANCE),
    "MvStudentTRandomWalk": lambda x: dict(
        nu=4, mu=SHARES, chol=x * ROOT, init_dist=vector_start(), steps=60
    ),
    "NormalMixture": lambda x: dict(w=SHARES, mu=x * SHARES, sigma=1),
    "OrderedLogistic": lambda x: dict(eta=x, cutpoints=CUTS),
    "OrderedMultinomial": lambda x: dict(eta=x, cutpoints=CUTS, n=9),
    "OrderedProbit": lambda x: dict(eta=x, cutpoints=CUTS),
    "RandomWalk": lambda x: dict(
        innovation_dist=pm.Laplace.dist(x, 1), init_dist=start(), steps=60
    ),
    "SkewNormal": lambda x: dict(mu=x, sigma=2, alpha=3),
    "SkewStudentT": lambda x: dict(a=2, b=3, mu=x, sigma=2),
    "StickBreakingWeights": lambda x: dict(alpha=x, K=5),
    "Triangular": lambda x: dict(lower=0, c=x, upper=2),
    "Truncated": lambda x: dict(args=[pm.Gamma.dist(2, x)], lower=1, upper=9),
    "TruncatedNormal": lambda x: dict(mu=x, sigma=2, lower=1, upper=3),
    "Wishart": lambda x: dict(nu=5, V=COVARIANCE),
    "WishartBartlett": lambda x: dict(S=COVARIANCE, nu=5),
    "ZeroInflatedBinomial": lambda x: dict(psi=x, n=9, p=0.3),
    "ZeroSumNormal": lambda x: dict(sigma=x, shape=(5, 4)),
}


def model_of(name):
    """A model whose variable "y" has this distribution."""
    with pm.Model() as model:
        arguments = ARGUMENTS[name](pm.Beta("x", 2, 2))
        if not name.startswith(("ICAR", "LKJ", "MatrixNormal", "Wishart", "ZeroSum")):
            arguments["size"] = 5
        getattr(pm, name)("y", *arguments.pop("args", ()), **arguments)
    return model

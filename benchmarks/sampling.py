"""Whole models through nutpie: one chain of 500 tuning steps and 500 draws, compile aside."""

import time
from contextlib import nullcontext

import numpy as np
import nutpie
import pymc as pm
from timing import heading, row

import pytensor_fastpath as fastpath
from pytensor_fastpath.tools.demo import simulated_model


def cox_model():
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(2000, 8))
    times, events = rng.exponential(np.exp(-covariates[:, 0])).round(3), rng.random(2000) < 0.7
    with pm.Model() as model:
        risk = covariates @ pm.Normal("b", shape=8)
        at_risk = (times >= times[:, None]).astype(float) @ pm.math.exp(risk)
        pm.Potential("partial", (events * (risk - pm.math.log(at_risk))).sum())
    return model


MODELS = {
    "county dummies, 12,000 x 400": lambda: simulated_model(12_000, 400),
    "Cox risk sets, 2000 rows": cox_model,
}


def seconds(build, plugin):
    with nullcontext() if plugin else fastpath.disabled():
        model = nutpie.compile_pymc_model(build())
    options = {"chains": 1, "seed": 1, "progress_bar": False}
    nutpie.sample(model, draws=5, tune=5, **options)
    start = time.perf_counter()
    nutpie.sample(model, draws=500, tune=500, **options)
    return time.perf_counter() - start


def run(backends):
    heading("Sampling with nutpie on Numba, seconds", "model", "stock", "plugin", "speed-up")
    for name, build in MODELS.items():
        stock, ours = seconds(build, False), seconds(build, True)
        row(name, stock, ours, stock / ours)

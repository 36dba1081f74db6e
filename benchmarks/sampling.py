"""Whole models through nutpie: one chain of 1000 tuning steps and 1000 draws, compile aside."""

import time
from contextlib import nullcontext

import nutpie
from timing import heading, row

import pytensor_fastpath as fastpath
from pytensor_fastpath.tools.demo import simulated_model

MODELS = {"county dummies, 12,000 x 400": simulated_model}


def seconds(build, plugin):
    with nullcontext() if plugin else fastpath.disabled():
        model = nutpie.compile_pymc_model(build())
    options = {"chains": 1, "seed": 1, "progress_bar": False}
    nutpie.sample(model, draws=5, tune=5, **options)
    start = time.perf_counter()
    nutpie.sample(model, draws=1000, tune=1000, **options)
    return time.perf_counter() - start


def run(backends):
    heading("Sampling with nutpie on Numba, seconds", "model", "stock", "plugin", "speed-up")
    for name, build in MODELS.items():
        stock, ours = seconds(build, False), seconds(build, True)
        row(name, stock, ours, stock / ours)

"""Time the plugin beside stock PyTensor, hand-written code and peers, on one thread."""

import argparse
import os
import warnings
from importlib import import_module

SUITES = (
    "families",
    "products",
    "strides",
    "cumulative",
    "pairwise",
    "joins",
    "loops",
    "likelihoods",
    "compiling",
    "crossover",
    "prices",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--backends", default="numba,c,jax")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    for variable in (
        "OPENBLAS_NUM_THREADS",
        "OMP_NUM_THREADS",
        "MKL_NUM_THREADS",
        "POLARS_MAX_THREADS",
    ):
        os.environ.setdefault(variable, "1")
    warnings.filterwarnings("ignore", ".*could not link to a BLAS")
    pytensor = import_module("pytensor")
    print(f"PyTensor {pytensor.__version__}, BLAS for C: {pytensor.config.blas__ldflags or 'none'}")
    for suite in arguments.suites or SUITES:
        import_module(suite).run(arguments.backends.split(","))


if __name__ == "__main__":
    main()

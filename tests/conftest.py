import os

for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

import numpy as np  # noqa: E402
import pytensor  # noqa: E402
import pytest  # noqa: E402

import pytensor_fastpath as fastpath  # noqa: E402

pytensor.config.on_opt_error = "raise"
pytensor.config.on_shape_error = "raise"


@pytest.fixture(params=["c", "numba", "jax"])
def backend(request):
    return request.param


@pytest.fixture(params=["python", "c", "numba", "jax"])
def any_backend(request):
    return request.param


@pytest.fixture(params=["python", "c", "numba"])
def raising_backend(request):
    """JAX cannot raise on values."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(20)


@pytest.fixture(autouse=True)
def switched_on():
    fastpath.enable()

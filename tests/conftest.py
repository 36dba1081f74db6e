import gc
import os
import signal
from collections import Counter

for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
# Compiling is most of the tests' time. The fuzzer's campaigns run at the users' settings.
os.environ.setdefault("NUMBA_OPT", "1")
os.environ.setdefault("PYTENSOR_FASTPATH_CHECK_BOUNDS", "1")
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    # PyTensor locks its cache while it compiles, so each worker has one of its own.
    folder = f"compiledir_%(short_platform)s-%(python_version)s-%(pytensor_version)s-{worker}"
    os.environ["PYTENSOR_FLAGS"] = f"compiledir_format={folder},{os.getenv('PYTENSOR_FLAGS', '')}"

import numpy as np  # noqa: E402
import pytensor  # noqa: E402
import pytest  # noqa: E402

import pytensor_fastpath as fastpath  # noqa: E402
from pytensor_fastpath.integrations import reuse  # noqa: E402
from tests.helpers import MODES  # noqa: E402

gc.set_threshold(100_000)  # rewriting and Numba make many small objects
pytensor.config.on_opt_error = "raise"
pytensor.config.on_shape_error = "raise"
pytensor.config.gcc__cxxflags = f"-O1 -g0 {pytensor.config.gcc__cxxflags}"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the cases marked `slow`")
    parser.addoption("--slow-only", action="store_true", help="run just those")
    parser.addoption(
        "--smoke",
        action="store_true",
        help="run the tests marked `smoke`, and the first two cases of each that compiles nothing",
    )


def _names(item):
    arguments = (getattr(item, "callspec", None) and item.callspec.params.values()) or ()
    return {value for value in arguments if isinstance(value, str)}


def _compiles(item):
    return bool(_names(item) & (MODES.keys() - {"python"}) or item.get_closest_marker("compiles"))


def _is_slow(item):
    return any(not mark.args or _names(item) & set(mark.args) for mark in item.iter_markers("slow"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        items[:] = [item for item in items if _is_slow(item) == config.getoption("--slow-only")]
    if not config.getoption("--smoke"):
        return
    taken = Counter()

    def is_taken(item):
        taken[item.function] += not _compiles(item)
        return item.get_closest_marker("smoke") or (
            not _compiles(item) and taken[item.function] <= 2
        )

    items[:] = filter(is_taken, list(items))


@pytest.fixture(autouse=True)
def interpreted_by_default(request):
    """What PyMC compiles along the way is interpreted, unless the test is marked `compiles`."""
    if request.node.get_closest_marker("compiles"):
        yield
    else:
        compiler = pytensor.config.cxx if _compiles(request.node) else ""
        with pytensor.config.change_flags(mode=MODES["python"], cxx=compiler):
            yield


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


@pytest.fixture
def interruptible():
    """Ctrl-C raises `KeyboardInterrupt`, also in a background job, which starts by ignoring it."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(autouse=True)
def switched_on():
    fastpath.enable()


@pytest.fixture(autouse=True)
def no_kept_graphs():
    """Tests patch rules and thresholds, which the cache's key does not hold."""
    reuse.clear()

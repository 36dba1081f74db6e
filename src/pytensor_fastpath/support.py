"""Which versions of its hosts the plugin runs on. This module imports on any."""

import re
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import pytensor  # noqa: F401 (so that its own `__version__` counts)

# `pyproject.toml` admits just these.
TESTED = {
    "PyTensor": ((2, 38), (3, 3), (3, 4)),
    "PyMC": ((5, 28), (6, 3), (6, 4), (6, 5)),
    "nutpie": ((0, 16),),
}
LEAST_NUMBA = (0, 62)

KRONECKER_LOSS = "KroneckerNormal and gp.MarginalKron keep PyMC's gradient, which can be wrong"
JAX_DISPATCH = "pytensor.link.jax.dispatch"
# The hosts' modules whose hooks have failed: see `integrations/hooks.py`.
unhooked: set[str] = set()


def release(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:2])


def _installed(package: str) -> str | None:
    """The package's version, read without importing it, which takes long."""
    if loaded := getattr(sys.modules.get(package), "__version__", None):
        return str(loaded)
    with suppress(PackageNotFoundError):
        return version(package)
    return None


def untested(package: str) -> str | None:
    """A message, unless the host's installed version is one that the plugin was tested with."""
    [(name, tested)] = (row for row in TESTED.items() if row[0].lower() == package)
    listed = ", ".join(f"{major}.{minor}" for major, minor in tested)
    installed = _installed(package) or "an unknown version"
    message = f"pytensor-fastpath supports {name} {listed}, not {installed}"
    return None if release(installed) in tested else message


def obstacle() -> str | None:
    """A message about the version that keeps the whole plugin off, if there is one."""
    if message := untested("pytensor"):
        return message
    if (numba := _installed("numba")) and release(numba) < LEAST_NUMBA:
        return "pytensor-fastpath needs Numba {}.{} or later, not {}".format(*LEAST_NUMBA, numba)
    return None

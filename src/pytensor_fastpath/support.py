"""Which versions of PyTensor, Numba and PyMC the plugin runs on. It imports on any."""

import re
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import pytensor

PYTENSOR_VERSIONS = ((2, 38), (3, 3), (3, 4))
PYMC_VERSIONS = ((5, 28), (6, 3), (6, 4), (6, 5))
LEAST_NUMBA = (0, 62)


def release(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:2])


def _installed(package: str) -> str | None:
    """Its version, without importing it, which takes long."""
    if found := getattr(sys.modules.get(package), "__version__", None):
        return str(found)
    with suppress(PackageNotFoundError):
        return version(package)
    return None


def _untested(name: str, found: str, tested: tuple[tuple[int, int], ...]) -> str | None:
    listed = ", ".join(f"{major}.{minor}" for major, minor in tested)
    message = f"pytensor-fastpath supports {name} {listed}, not {found}"
    return None if release(found) in tested else message


def obstacle() -> str | None:
    """What is unsupported in this environment, if anything."""
    if untested := _untested("PyTensor", pytensor.__version__, PYTENSOR_VERSIONS):
        return untested
    if (numba := _installed("numba")) and release(numba) < LEAST_NUMBA:
        return "pytensor-fastpath needs Numba {}.{} or later, not {}".format(*LEAST_NUMBA, numba)
    return None


def pymc_obstacle() -> str | None:
    """The hooks rely on PyMC's internals, so they need a version that was tested."""
    return _untested("PyMC", _installed("pymc") or "an unknown version", PYMC_VERSIONS)

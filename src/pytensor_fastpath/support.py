"""Which versions of PyTensor and Numba the plugin runs on. It imports on any."""

import re
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import pytensor

PYTENSOR_VERSIONS = ((2, 38), (3, 3), (3, 4))
LEAST_NUMBA = (0, 62)


def release(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:2])


def _numba_version() -> str | None:
    """Without importing it, which takes long."""
    if "numba" in sys.modules:
        return str(sys.modules["numba"].__version__)
    with suppress(PackageNotFoundError):
        return version("numba")
    return None


def obstacle() -> str | None:
    """What is unsupported in this environment, if anything."""
    if release(pytensor.__version__) not in PYTENSOR_VERSIONS:
        tested = ", ".join(f"{major}.{minor}" for major, minor in PYTENSOR_VERSIONS)
        return f"pytensor-fastpath supports PyTensor {tested}, not {pytensor.__version__}"
    if (numba := _numba_version()) and release(numba) < LEAST_NUMBA:
        return "pytensor-fastpath needs Numba {}.{} or later, not {}".format(*LEAST_NUMBA, numba)
    return None

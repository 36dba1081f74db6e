import pytest

from pytensor_fastpath.compiler.frontend import sampler


@pytest.fixture
def one_by_one(monkeypatch):
    """Even long arrays are drawn by NumPy's routines, so that their numbers can be compared."""
    for name in ("_LEAST_FOR_EXACT", "_LEAST_FOR_PARTIAL"):
        monkeypatch.setattr(sampler, name, 2**40)

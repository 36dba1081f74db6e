import pytest

from pytensor_fastpath.rewrites.series import costs


@pytest.fixture(autouse=True)
def without_the_filter(monkeypatch):
    """These tests are of the dense factor, which a Matérn kernel on one input would not reach."""
    monkeypatch.setattr(costs, "POINTS_PER_STATE", 10**9)

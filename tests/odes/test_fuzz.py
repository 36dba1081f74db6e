from collections import Counter
from unittest.mock import patch

import pytest

from pytensor_fastpath.compiler.runtime.programs import specialise
from pytensor_fastpath.rewrites.odes import kernels, ops
from tests.fuzz import odes

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize(
    "family", ["deep decay", "absorption", "damped oscillator", "infusion", "stiff absorption"]
)
def test_random_systems_are_as_accurate_as_in_stock(family):
    counts = Counter()
    assert list(odes.faults([1], [family], counts=counts)) == []
    assert counts["entries"]


def test_an_early_output_of_an_entry_that_leaves_zero_is_accurate():
    assert list(odes.faults([1115], ["limit cycle"])) == []


def test_an_error_control_that_neglects_small_entries_is_caught():
    def under_another_key(kernel, **params):
        """The cache of machine code does not see a patched constant."""
        return specialise(kernel, **params, planted="no relative aim")

    with (
        patch.multiple(kernels, _AIM=1e300, _OF_SIZE=2.0**-28, _OF_PEAK=2.0**-28),
        patch.object(ops, "specialise", under_another_key),
    ):
        assert "is off by" in next(odes.faults(range(8), ["deep decay"]))

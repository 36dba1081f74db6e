from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest

from pytensor_fastpath.rewrites.likelihoods import groups, regions
from tests.fuzz import campaign, densities, models

SEEDS = (8, 15, 18)  # of plain models, whose rows are tabulated, summarised and collapsed


def faults(seeds, backend, kinds, counts):
    for seed in seeds:
        with campaign.bounds_checks(campaign.checks_bounds(seed)), campaign.quietly():
            if reason := densities.fault(seed, counts, backend, kinds):
                yield reason


def assert_agree(seeds, backend, kinds):
    counts = Counter()
    assert list(faults(seeds, backend, kinds, counts)) == []
    assert counts["compared"] == len(seeds)
    return counts


@pytest.mark.parametrize("backend", ["c", "numba"])
@pytest.mark.slow("numba")
def test_random_models_agree(backend):
    counts = assert_agree(SEEDS, backend, ["plain"])
    assert counts.keys() >= {"fuse_loops", "sufficient_statistics", "collapse_rows"}


@pytest.mark.parametrize("kind", models.KINDS)
@pytest.mark.slow(*models.KINDS.keys() - {"censored", "truncated", "missing"})
def test_each_kind_of_model_agrees(kind):
    assert_agree([0], "c", [kind])


def forgets_counts(weights):
    return groups.padded(np.ones_like(weights))


def test_a_planted_fault_is_caught():
    with patch.object(regions, "padded", forgets_counts):
        assert "output 0[0] is" in next(faults(SEEDS[1:], "python", ["plain"], Counter()))

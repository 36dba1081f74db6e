"""Large data is read in blocks: the answer is the same, and little memory is needed."""

import tracemalloc

import numpy as np
import pytest

from pytensor_fastpath import blocks
from pytensor_fastpath.rewrites.likelihoods.groups import identical_rows
from pytensor_fastpath.rewrites.likelihoods.moments import Columns, Simplices
from tests.likelihoods.common import checked, fired
from tests.likelihoods.test_statistics import SPELLINGS, A, B, S


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "ENTRIES", 50)


@pytest.mark.parametrize("spelling", ["regression", "collinear", "varying intercepts", "Poisson"])
def test_statistics_across_blocks(spelling, small_blocks):
    assert "sufficient_statistics" in fired(checked(SPELLINGS[spelling], A, B, S))


@pytest.mark.parametrize("levels", [1, 255, 256, 700])
def test_groups_across_blocks(levels, small_blocks):
    column = np.random.default_rng(0).permutation(np.arange(3000) % levels)
    numbers = {}
    labels = [numbers.setdefault(value, len(numbers)) for value in column]
    groups = identical_rows([column[:, None]], len(column))
    assert groups.labels.tolist() == labels
    assert groups.first.tolist() == [labels.index(n) for n in range(levels)]
    assert groups.counts.tolist() == np.bincount(labels).tolist()
    assert groups.sorted_rows().tolist() == np.argsort(labels, kind="stable").tolist()
    assert not groups.agree_on(np.r_[column[:-1], -1][:, None])


def test_a_fingerprint_is_of_the_values_not_the_layout(small_blocks):
    x = np.arange(600).reshape(20, 30)
    assert blocks.fingerprint(x) == blocks.fingerprint(np.asfortranarray(x))
    assert blocks.fingerprint(x[:, 3], "float64") == blocks.fingerprint(x[:, 3] * 1.0)
    assert blocks.fingerprint(x) != blocks.fingerprint(np.minimum(x, 598))
    assert blocks.is_arange(x, 600) and not blocks.is_arange(np.minimum(x, 598), 600)


@pytest.mark.parametrize("levels", [0, 1000])
def test_groups_and_moments_take_less_memory_than_the_data(levels):
    rng, length = np.random.default_rng(0), 10**6
    data = rng.normal(size=(length, 2))
    keys = [rng.integers(levels, size=(length, 1))] if levels else []
    tracemalloc.start()
    try:
        blocks.fingerprint(data.T)
        simplices = Simplices(identical_rows(keys, length), Columns(list(data.T), 2, 2, [1]))
        _, table, weights = simplices.weighted_rows()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(table) == 3 * max(levels, 1) and peak < data.nbytes
    np.testing.assert_allclose(table.T * weights @ table, data.T @ data, rtol=1e-10)

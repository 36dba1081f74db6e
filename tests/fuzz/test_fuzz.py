from collections import Counter
from contextlib import suppress
from unittest.mock import patch

import pytest

from pytensor_fastpath.ops.relations import levels
from pytensor_fastpath.rewrites.analysis import one_hot
from pytensor_fastpath.rewrites.analysis.relation import Relation
from pytensor_fastpath.rewrites.loops import mapping, sequences
from pytensor_fastpath.rewrites.pairwise import scalars
from tests.fuzz import campaign, compare, extremes, planted
from tests.fuzz.graphs import FAMILIES, Case, build


def faults(graphs, backend, counts, families=FAMILIES):
    for seed in range(graphs):
        with campaign.bounds_checks(campaign.checks_bounds(seed)), campaign.quietly():
            if reason := compare.fault(seed, counts, backend, families):
                yield reason


@pytest.mark.slow("numba")
def test_random_graphs_agree(any_backend):
    graphs, counts = 60 if any_backend == "python" else 2, Counter()
    assert list(faults(graphs, any_backend, counts)) == []
    assert counts["compared"] >= 0.9 * graphs


def ignores_strictness(xp, a, b, strict, original=levels._ordered_levels):
    return original(xp, a, b, False)


def forgets_flips(self, x, original=sequences.Counter.rows):
    return original(self, x)[0], False


def rounds_powers(base, exponent, original=scalars._power):
    return original(base, scalars.constant(round(exponent.value or 1)))


# The family that should show a fault, and where to plant it.
FAULTS = {
    "products": (one_hot, "WrapLabels", lambda clamps: lambda labels, size: labels.astype("int64")),
    "cumulative": (levels, "_ordered_levels", ignores_strictness),
    "pairwise": (scalars._SPELLINGS, "pow", rounds_powers),
    "joins": (Relation, "T", property(lambda self: self)),
    "loops": (sequences.Counter, "rows", forgets_flips),
}


@pytest.mark.parametrize("family", FAULTS)
@pytest.mark.slow("products", "loops")
def test_a_planted_fault_is_caught(family):
    owner, name, fault = FAULTS[family]
    planting = (
        patch.dict(owner, {name: fault})
        if isinstance(owner, dict)
        else patch.object(owner, name, fault)
    )
    with planting:
        assert any(faults(400, "python", Counter(), [family]))


def test_an_unstable_formula_is_caught():
    softplus, places = extremes.FORMULAS["softplus"][0], extremes.PLACES["loops"]
    with (
        patch.object(mapping, "with_constants_merged", lambda outputs, inputs: outputs),
        patch.object(mapping, "stabilised", lambda outputs, inputs: outputs),
        patch.dict(extremes.FORMULAS, {"softplus": (softplus, (800,))}, clear=True),
        patch.dict(places, {"product": places["product"]}, clear=True),
    ):
        cases = (build(seed, ["loops"]) for seed in range(100))
        with campaign.quietly():
            assert any(compare.case_fault(x, "python") for x in cases if x and x.is_extreme)


def test_a_compile_that_swallows_the_timeout_is_still_ended():
    def endless(inputs, outputs):
        with suppress(TimeoutError):
            sum(1 for _ in range(10**9))
        sum(1 for _ in range(10**9))

    with patch.object(compare, "SECONDS", 0.05):
        assert isinstance(compare.outcome(endless, Case({}, [], [], 0)).results, TimeoutError)


def test_each_planted_fault_has_its_place_in_the_source():
    for file, right, *_ in planted.FAULTS:
        assert (planted.SOURCE / file).read_text().count(right) == 1, right

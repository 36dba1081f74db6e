"""The comparison rejects wrong numbers of any size, and accepts what rounding explains."""

import os
from argparse import Namespace
from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from tests.fuzz import campaign, compare
from tests.fuzz.arithmetic import Jittered
from tests.fuzz.differences import slope_difference
from tests.fuzz.excuses import EXCUSES
from tests.fuzz.graphs import Case
from tests.fuzz.oracle import Reference, difference
from tests.helpers import compiled, like, literal


def reference_of(formula, *arguments):
    arguments = [np.asarray(x) for x in arguments]
    inputs = [like(x) for x in arguments]
    return Reference(literal(inputs, [formula(*inputs)]), arguments)


def accepts(got, formula, *arguments):
    with campaign.quietly():
        reference = reference_of(formula, *arguments)
        [expected] = reference.results
        return not difference([np.array(got, expected.dtype)], [expected], reference, EXCUSES)


def test_a_large_entry_hides_no_error_in_a_small_one():
    def gradient(x):
        return pt.grad((x**2).sum() / 2, x)

    assert accepts([1e12 + 0.01, 1], gradient, [1e12, 1])
    assert not accepts([1e12, -50], gradient, [1e12, 1])
    assert not accepts([1e12, 1 + 1e-10], gradient, [1e12, 1])


def test_small_numbers_in_float32_are_not_zeros():
    x = np.full(3, 0.002, "float32")
    assert accepts(x, pt.sin, x)
    assert not accepts(0 * x, pt.sin, x)
    assert not accepts(1.0001 * x, pt.sin, x)


def test_cancellation_excuses_its_own_entry_and_no_more():
    def sums(x):
        return x.sum(1)

    x = [[1e8 + 0.1, 0.3, -1e8], [0.1, 0.3, 0]]
    assert accepts([0.4, 0.4], sums, x)
    assert not accepts([0.4, 0.4 + 1e-9], sums, x)
    assert not accepts([0.4001, 0.4], sums, x)


def test_cancellation_within_a_scan_counts():
    def steps(x):
        return pytensor.scan(lambda a: (pt.exp(a) - 1) / a, [x], return_updates=False)

    assert accepts([1 + 5e-10], steps, [1e-9])
    assert not accepts([1.001], steps, [1e-9])


def test_a_tie_does_not_pass_for_ill_conditioning():
    def gradient(x):
        return pt.grad(pt.exp(x).max(), x)

    assert not accepts([0, 0], gradient, [0.3, 0.1])
    assert not accepts([0, 1], lambda x: pt.switch(x >= x[::-1], 1.0, 0), [0.3, 0.3])


def test_a_rerun_starts_from_the_exact_results_of_a_scan_and_its_gradient():
    def gradient(x):
        start = pt.zeros((), "float64")
        states = pytensor.scan(lambda a, s: pt.sin(a + s), [x], [start], return_updates=False)
        return pt.grad(states.sum(), x)

    reference = reference_of(gradient, [0.1, 0.2, 0.3])
    np.testing.assert_array_equal(reference.rerun(Jittered()), reference.results)


def test_only_an_infinity_from_underflow_may_become_finite():
    def upper_tail(x, scale):
        return pt.log1mexp(pt.switch(scale > 0, pt.log1mexp(-x), 0))

    assert accepts(-800, upper_tail, 800.0, 1.0)
    assert not accepts(-3, upper_tail, 800.0, 1.0)
    assert not accepts(-800, upper_tail, 800.0, -1.0)  # the check has failed


def test_only_a_nan_from_a_zero_may_become_the_number_that_a_zero_gives():
    dummies, x = np.eye(2), [np.nan, 3]
    assert accepts([np.nan, 3], pt.dot, dummies, x)
    assert not accepts([np.nan, 4], pt.dot, dummies, x)
    assert not accepts([0, 3], pt.dot, dummies, x)


@pytest.mark.parametrize(
    ("got", "expected"),
    [
        ([np.array(-np.inf)], [np.array(np.inf)]),
        ([np.array(1.0)], [np.array(np.inf)]),
        ([np.array(np.nan)], [np.array(1.0)]),
        ([np.ones(1)], [np.ones(2)]),
        ([np.ones(1, "float32")], [np.ones(1)]),
        ([np.array(2**60 + 1)], [np.array(2**60)]),
        (TypeError(), IndexError()),
        ([np.ones(1)], TypeError()),
    ],
)
def test_infinities_types_and_errors_are_compared(got, expected):
    assert difference(got, expected)


@pytest.mark.parametrize("factor", [1, 2])
def test_where_stock_raises_the_result_must_be_the_one_as_written(factor):
    def failing_in_stock(inputs, outputs, backend="python"):
        if not fastpath.is_enabled():
            raise TypeError("a fault of a stock rewrite")
        return compiled(inputs, [factor * x for x in outputs])

    case = Case({(x := pt.dvector()): np.ones(2)}, [pt.exp(x)], [], 0)
    with patch.object(compare, "compiled", failing_in_stock):
        assert bool(compare.case_fault(case, "python")) == (factor != 1)


@pytest.mark.parametrize(("slope", "is_right"), [(1, True), (-50, False)])
def test_finite_differences_check_each_entry(slope, is_right, rng):
    def cost(x):
        return 1e12 * x[0] + np.sin(x[1])

    assert (
        slope_difference(cost, [np.zeros(2)], [np.array([1e12, slope])], rng) is None
    ) == is_right


def crashing_without_checks(seed, counts):
    if os.environ["PYTENSOR_FASTPATH_CHECK_BOUNDS"] == "0":
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork")  # the children use none of the other tests' threads
def test_a_campaign_runs_both_kinds_of_code_and_outlasts_a_crash(capsys):
    arguments = Namespace(fail_fast=False, minutes=np.inf)
    assert campaign.run(crashing_without_checks, range(4), arguments) == 1
    assert capsys.readouterr().out.count("without bounds checks: its process ended") == 2

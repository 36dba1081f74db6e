"""PyTensor interprets a program's graph for calls that no kernel serves."""

import pickle
from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pytensor_fastpath.compiler.frontend import graph_programs, nodes

pytestmark = pytest.mark.compiles


def test_a_fault_of_the_compiler_warns_once_and_gives_the_answer():
    x = pt.dvector()
    fn = pytensor.function([x], pt.exp(x).sum())
    with patch.object(graph_programs, "Version", side_effect=KeyError("planted")) as version:
        with pytest.raises(KeyError, match="planted"):
            fn(np.zeros(3))
        with pytensor.config.change_flags(on_opt_error="warn"):
            with pytest.warns(RuntimeWarning, match="failed to compile.*planted"):
                assert fn(np.zeros(3)) == 3
            assert fn(np.zeros(70)) == 70
    assert version.call_count == 2


def test_a_function_pickles_after_a_call_with_the_wrong_lengths():
    def step(y, matrix):
        return matrix + pt.linalg.solve(matrix, y, assume_a="pos").sum() ** 2

    rows, x = pt.dmatrix(), pt.dvector()
    total = pytensor.scan(step, [rows], [pt.diag(x)], return_updates=False).sum()
    fn = pytensor.function([rows, x], total)
    with pytest.raises(ValueError):
        fn(np.ones((1, 3)), np.ones(2))
    assert pickle.loads(pickle.dumps(fn))(np.ones((1, 2)), np.ones(2)) == pytest.approx(18)


def test_a_fault_of_the_front_end_warns_and_gives_the_answer():
    x = pt.dvector()
    fn = pytensor.function([x], pt.exp(x).sum())
    with (
        pytensor.config.change_flags(on_opt_error="warn"),
        patch.object(nodes, "apply_scalar", side_effect=KeyError("planted")),
    ):
        with pytest.warns(RuntimeWarning, match="failed to compile.*planted"):
            assert fn(np.zeros(3)) == 3
        with pytest.warns(RuntimeWarning, match="failed to compile.*planted"):
            fn = pytensor.function([x], pt.exp(x).sum())
    assert fn(np.zeros(4)) == 4


def test_a_refusal_is_remembered():
    x, steps = pt.dvector(), pt.lscalar()
    total = pytensor.scan(pt.sin, None, [x], n_steps=steps, return_updates=False).sum()
    fn = pytensor.function([x, steps], total)
    with patch.object(graph_programs, "translated", wraps=graph_programs.translated) as translated:
        assert [fn(np.ones(n), 0) for n in range(60, 70)] == [0] * 10
        assert translated.call_count == 1
        assert fn(np.ones(60), 1) == pytest.approx(60 * np.sin(1))


def test_lengths_that_all_change_come_to_share_a_kernel(rng, monkeypatch):
    monkeypatch.setattr(graph_programs, "_MOST_SPECIAL_VERSIONS", 3)
    inputs = pt.dvectors(5)
    fn = pytensor.function(inputs, sum(pt.exp(x).sum() for x in inputs))
    for _ in range(200):
        lengths = rng.permutation(np.geomspace(2, 20_000, 40).astype(int) + np.arange(40))[:5]
        assert fn(*map(np.zeros, lengths)) == lengths.sum()
    [node] = fn.maker.fgraph.apply_nodes
    assert len(node.op.program(node).versions) < 15

"""PyTensor interprets a program's graph for calls that no kernel serves."""

import pickle
from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pytensor_fastpath.compiler import graph_programs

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

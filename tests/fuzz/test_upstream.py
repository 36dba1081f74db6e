import pytest

from tests.upstream import Outcome, excuse

READING = "topo = f.maker.fgraph.toposort()"


@pytest.mark.parametrize(
    ("test", "statement", "before", "is_expected"),
    [
        ("test_sum", "assert isinstance(topo[0].op, Sum)", READING, True),
        ("test_sum", "assert f(x) == 3", READING, False),
        ("test_sum", "assert_allclose(topo[0].inputs[0].data, 3)", READING, False),
        ("test_quadrature", "assert len(nodes) == 3", "nodes = f(x)", False),
        ("test_in_mutable", "assert not np.array_equal(a, b)", "", True),
        ("test_in_mutable", "assert np.array_equal(a, b)", "", False),
    ],
)
def test_only_a_look_at_nodes_or_buffers_is_expected_to_fail(test, statement, before, is_expected):
    outcome = Outcome(True, "AssertionError", statement, before)
    assert bool(excuse(f"tests/test_x.py::{test}[case]", outcome)) == is_expected

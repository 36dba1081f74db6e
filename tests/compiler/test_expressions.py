import numpy as np
import pytest

from pytensor_fastpath.compiler.ir import expressions as ex
from pytensor_fastpath.compiler.ir.expressions import Buffer, Op, axis, constant, load, variable
from pytensor_fastpath.compiler.ir.traversal import step_of, substituted, walk
from pytensor_fastpath.compiler.ir.vectors import across_lanes

x, y = variable("x", "float64"), variable("y", "float64")
i, j = axis(5), axis(7)


def test_equal_expressions_are_one_object():
    assert (x + y) * 2 is 2 * (x + y)
    assert axis(5) is i and axis(5, 1) is not i
    assert variable("x", "float64") is not x
    assert constant(np.nan, "float64") is constant(np.nan, "float64")
    assert constant(0.0, "float64") is not constant(-0.0, "float64")


def test_floats_are_simplified_only_where_no_bit_changes():
    assert x * 1 is x and -x * y is -(x * y) and abs(-x) is abs(x)
    assert (x + 0).op is Op.ADD  # which turns -0 into 0
    assert (x * 0).op is Op.MUL and (x - x).op is Op.SUB  # which may be NaN
    assert (x + 1) + 2 is not x + 3


def test_an_index_has_one_spelling():
    assert (i + 1) * 3 + (j - 2) is i * 3 + j + 1
    assert i * 0 is constant(0) and i // 1 is i and (constant(7) % 4).value == 3


def test_whole_constants_wrap_as_their_dtype_does():
    assert (constant(127, "int8") + 1).value == -128
    assert (constant(0, "uint64") - 1).value == 2**64 - 1


def test_dtypes_never_mix():
    with pytest.raises(TypeError, match="one dtype"):
        x + i
    with pytest.raises(TypeError, match="no truth value"):
        bool(x < y)
    assert (x < y).dtype == "bool" and (ex.cast(i, "float32") * 0.1).args[1].dtype == "float32"


def test_a_scalar_stands_in_every_lane():
    vector = load(Buffer("b", "float64"), i, 8)
    assert (vector * x).lanes == 8 and across_lanes(Op.ADD, vector).lanes == 1


def test_strides():
    assert [step_of(i * 7 - j + 3, index) for index in (i, j, axis(9))] == [7, -1, 0]
    assert step_of(i * i, i) is None
    assert step_of(load(Buffer("labels", "int64"), i), i) is None


def test_substitution_simplifies_again():
    buffer = Buffer("b", "float64")
    value = ex.select(i < 2, load(buffer, i * 7 + j), x)
    assert substituted([value], {i: constant(1)})[0] is load(buffer, j + 7)


def test_a_long_chain_needs_no_recursion():
    total = x
    for _ in range(5000):
        total = total * y + 1
    assert len(walk(substituted([total], {x: y}))) == 10_002

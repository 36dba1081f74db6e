"""The verifier of the tensor IR, which also checks every program that the other tests compile."""

import pytest

from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.operations import Value

x, labels = v.placeholder((3, 4), "float64"), v.placeholder((5,), "int64")


def test_what_the_builders_make_is_valid():
    taken = v.gather(v.elementwise("exp", x), [v.normalize_indices(labels, 3)])
    product = v.product(v.transpose(taken, [1, 0]), v.running("add", taken, 0, True))
    values = v.postorder([v.reduce("add", v.join([product, x], 0), [1])])
    o.verify(values)
    assert values[-1].shape == (7, 1)


@pytest.mark.parametrize(
    "op, args, shape, dtype",
    [
        (o.Map("exp"), [x], (4, 3), "float64"),
        (o.Transpose((1, 0)), [x], (3, 4), "float64"),
        (o.Reduce("add", (0,)), [x], (4,), "float64"),
        (o.Take(), [x, x], (3, 4, 4), "float64"),
        (o.MatMul(), [x, x], (3, 4), "float64"),
        (o.Reshape(), [x], (12,), "int64"),
        (o.Literal("1"), [x], (), "int64"),
    ],
)
def test_a_value_that_does_not_fit_is_named(op, args, shape, dtype):
    with pytest.raises(TypeError, match=type(op).__name__):
        o.verify([Value(op, args, shape, dtype)])

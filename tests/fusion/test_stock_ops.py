"""Each of PyTensor's Ops is translated, or is replaced before fusion, or is named as foreign."""

import pkgutil
from contextlib import suppress
from importlib import import_module
from itertools import product
from pathlib import Path

import pytensor.scalar as ps
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.op import Op
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import dispatch, scalars, translation  # noqa: F401
from pytensor_fastpath.compiler.ir.guards import Unsupported
from pytensor_fastpath.compiler.ir.tensors import placeholder

PACKAGES = "pytensor.scalar", "pytensor.sparse", "pytensor.tensor"
# The translator handles these itself, by their inner graphs or their indices.
STRUCTURAL = (
    *(OpFromGraph, Blockwise, ps.basic.ScalarInnerGraphOp, RandomVariable, Subtensor),
    *(*compat.INDEX_READS, *compat.INDEX_WRITES, *compat.LABEL_WRITES),
)
# Rules replace these, or they occur only within an Op that is translated whole.
REPLACED = {"Nonzero", "Unique", "MakeSlice", "MulWithoutZeros"}
SPARSE_PRODUCTS = {"Dot", "StructuredDot"}
# Each foreign Op, with the words by which the manual names it.
FOREIGN = {
    **{"Bartlett": "`bartlett`", "Fourier": "`fourier`", "Default": "`default`"},
    **{"Eig": "`eig`", "Sqrtm": "`sqrtm`", "QZ": "`qz`", "TensorSolve": "`tensorsolve`"},
    **{"EigvalshGrad": "`eigvalsh`", "DefaultGeneratorMakerOp": "`default_rng`"},
    **dict.fromkeys(("MinimizeOp", "MinimizeScalarOp"), "`pytensor.tensor.optimize`"),
    **dict.fromkeys(("RootOp", "RootScalarOp"), "`pytensor.tensor.optimize`"),
    **dict.fromkeys(("Angle", "Complex", "ComplexFromPolar", "Imag"), "complex arrays"),
    **{name: f"`{name.lower()}`" for name in ("GammaL", "GammaU", "Deg2Rad", "Rad2Deg")},
    **{name: f"`{name.lower()}`" for name in ("XlogX", "XlogY0")},
}


def subclasses(base):
    return {base}.union(*map(subclasses, base.__subclasses__()))


@pytest.fixture(scope="module")
def stock_ops():
    """A class with subclasses in PyTensor is a base, and those subclasses stand for it."""
    for package in PACKAGES:
        for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
            import_module(module.name)
    ops = {op for op in subclasses(Op) if op.__module__.startswith(PACKAGES)}
    return {op for op in ops if ops.isdisjoint(op.__subclasses__())}


def is_translated(op_class):
    if issubclass(op_class, STRUCTURAL):
        return True
    op = object.__new__(op_class)
    if not isinstance(op, ps.ScalarOp):
        return dispatch.translation_of(op) is not None
    for dtype, operands in product(("float64", "int64"), range(1, 5)):
        with suppress(Unsupported, TypeError, ValueError, IndexError):
            scalars.apply_scalar(op, [placeholder((), dtype)] * operands, [dtype])
            return True
    return False


def test_no_dense_op_is_foreign_unnoticed(stock_ops):
    dense = {op for op in stock_ops if not op.__module__.startswith("pytensor.sparse")}
    untranslated = {op.__name__ for op in dense if not is_translated(op)}
    assert untranslated == {op.__name__ for op in dense} & {*REPLACED, *FOREIGN}


def test_the_sparse_products_keep_their_names(stock_ops):
    assert {op.__name__ for op in stock_ops if "sparse.math" in op.__module__} >= SPARSE_PRODUCTS


def test_the_manual_names_every_foreign_op():
    manual = (Path(__file__).parents[2] / "rewrites/fusion.md").read_text()
    assert [x for x in (*FOREIGN.values(), "`pytensor.sparse`") if x not in manual] == []

"""A stock product, behind a check of its operands' strides."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.utils import MethodNotDefined
from pytensor.link.c.op import COp
from pytensor.tensor.blas import BatchedDot, Dot22, Dot22Scalar, Gemm, Gemv
from pytensor.tensor.math import Dot

from pytensor_fastpath import compat
from pytensor_fastpath.link.kernel_op import KernelOp, c_view
from pytensor_fastpath.link.specialise import Program, specialise
from pytensor_fastpath.rewrites.strides import kernels


@dataclass(frozen=True)
class ProductForm:
    """How to stand in for one stock Op."""

    kernel: Callable[..., Any]  # takes the same inputs
    operands: tuple[int, int]  # which of them BLAS multiplies
    takes_reversed: bool = False  # stock is fast on negative strides, but wrong on zero ones


# A subclass comes before its base.
FORMS: dict[type, ProductForm] = {
    compat.CGemv: ProductForm(kernels.updated_product, (2, 3), takes_reversed=True),
    **dict.fromkeys(
        compat.C_GER, ProductForm(kernels.rank_one_update, (2, 3), takes_reversed=True)
    ),
    **dict.fromkeys((Gemv, Gemm), ProductForm(kernels.updated_product, (2, 3))),
    **dict.fromkeys((Dot, Dot22, BatchedDot), ProductForm(kernels.product, (0, 1))),
    Dot22Scalar: ProductForm(kernels.scaled_product, (0, 1)),
}


def form_of(op: Op) -> ProductForm:
    return next(form for op_type, form in FORMS.items() if isinstance(op, op_type))


def _merged(method: str) -> Callable[..., list[str]]:
    def merged(self: "StrideGuard", **kwargs: Any) -> list[str]:
        stock = getattr(self.stock, method)(**kwargs) if isinstance(self.stock, COp) else []
        return [*stock, *getattr(KernelOp, method)(self, **kwargs)]

    return merged


class StrideGuard(KernelOp):
    """Runs `stock`'s own code on operands that it handles well, and a kernel on the others.

    The check is inside the node, so that contiguous operands pay for no further one.
    """

    __props__ = ("stock",)

    def __init__(self, stock: Op) -> None:
        self.stock = stock
        self.destroy_map = stock.destroy_map

    def __str__(self) -> str:
        return f"StrideGuard{{{self.stock}}}"

    def stock_node(self, node: Apply) -> Apply:
        return Apply(self.stock, node.inputs, [out.type() for out in node.outputs])

    def make_node(self, *inputs: Variable) -> Apply:
        node = self.stock.make_node(*inputs)
        return Apply(self, node.inputs, [out.type() for out in node.outputs])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        self.stock.perform(node, inputs, outputs)

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return compat.inferred_shapes(self.stock_node(node), shapes)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return self.stock.L_op(inputs, outputs, cotangents)

    def program(self, node: Apply) -> Program:
        form = form_of(self.stock)
        left, right = (node.inputs[n] for n in form.operands)
        return specialise(form.kernel, rows=int(left.ndim == 3), vector=right.ndim == 1)

    def c_code(
        self, node: Apply, name: str, inputs: Sequence[str], outputs: Sequence[str], sub: Any
    ) -> str:
        kernel = super().c_code(node, name, inputs, outputs, sub)
        if isinstance(self.stock, COp):
            with suppress(NotImplementedError, MethodNotDefined):
                stock = self.stock.c_code(node, name, inputs, outputs, sub)
                return f"if ({self._c_test(node, inputs)}) {{ {kernel} }} else {{ {stock}\n}}"
        return kernel  # with no BLAS stock goes through Python, which is slower on any strides

    def _c_test(self, node: Apply, names: Sequence[str]) -> str:
        form = form_of(self.stock)
        test = "has_zero_stride" if form.takes_reversed else "is_hostile"
        either = " || ".join(f"{c_view(node.inputs[n], names[n])}.{test}()" for n in form.operands)
        if not isinstance(self.stock, Gemm):
            return either
        z, _, a, b, _ = (f"PyArray_DIMS({name})" for name in names)
        return (
            f"({either}) && {z}[0] == {a}[0] && {z}[1] == {b}[1]"  # the kernel does not broadcast
        )

    @property
    def params_type(self) -> Any:
        return self.stock.params_type  # an AttributeError means that there are none

    def get_params(self, node: Apply) -> Any:
        if not isinstance(self.stock, COp):
            raise MethodNotDefined("get_params")
        return self.stock.get_params(node)

    def c_support_code(self, **kwargs: Any) -> list[str]:
        stock = [self.stock.c_support_code(**kwargs)] if isinstance(self.stock, COp) else []
        return [*stock, *super().c_support_code(**kwargs)]

    def c_code_cache_version_apply(self, node: Apply) -> tuple[Any, ...]:
        ours = super().c_code_cache_version_apply(node)
        if not isinstance(self.stock, COp):
            return ours
        test = self._c_test(node, [f"input{n}" for n in range(len(node.inputs))])
        return (*ours, test, self.stock.c_code_cache_version())

    c_headers = _merged("c_headers")
    c_header_dirs = _merged("c_header_dirs")
    c_libraries = _merged("c_libraries")
    c_lib_dirs = _merged("c_lib_dirs")
    c_compile_args = _merged("c_compile_args")

"""Finds the eigenvectors and singular vectors whose signs cannot change a program's results.

LAPACK's choice of signs follows from its rounding, so no other method can repeat it. But in
`v @ diag(f(w)) @ v.T`, in a pseudo-inverse and in most gradients the signs cancel, and then many
small matrices may go to a faster kernel.

Suppose that vector k of each matrix were multiplied by a sign `s[k]`. A value's *parity* is the set
of its axes along which it would then be multiplied by `s`. A value may have several: a diagonal
matrix is unchanged both by no signs and by signs along its two axes.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir.tensors import Value, is_zero, postorder
from pytensor_fastpath.compiler.library.blocked import blocked_product
from pytensor_fastpath.compiler.library.decompositions import svd, symmetric_eigen
from pytensor_fastpath.compiler.runtime.programs import specialise

Parities = set[frozenset[int]]
_EVEN = frozenset[int]()
_SUMMED = 0  # stands for the inner axis of a product, as all other axes count from the end
_KERNELS = {(f.__module__, f.__name__): f for f in (blocked_product, svd, symmetric_eigen)}


def _kernel_of(x: Value) -> tuple[Any, dict[str, Any]]:
    """Which of `_KERNELS` the value calls, if any, and its parameters."""
    match getattr(x.op.callee, "key", None) if isinstance(x.op, o.Invoke) else None:
        case (str(module), str(name), params) if (module, name) in _KERNELS:
            return _KERNELS[module, name], dict(params)
    return None, {}


def _as_plain_product(x: Value) -> Value:
    """The result of a call of `blocked_product` as a `MatMul`, and any other value as it is."""
    is_product = isinstance(x.op, o.CallResult) and _kernel_of(x.args[0])[0] is blocked_product
    return Value(o.MatMul(), x.args[0].args[:2], x.shape, x.dtype) if is_product else x


def _reshaped(x: Value) -> Value:
    return x.args[0] if isinstance(x.op, o.Reshape) else x


def _long_axes(x: Value) -> list[int]:
    return [axis for axis, n in enumerate(x.shape, -x.ndim) if n != 1]


def _is_diagonal(x: Value) -> bool:
    """Whether it is zero wherever its row and its column differ, as `diag` is translated."""
    x = _reshaped(x) if _reshaped(x).shape[-2:] == x.shape[-2:] else x
    if x.op != o.Map("select") or x.ndim < 2 or not is_zero(x.args[2]):
        return False
    mask, n = _reshaped(x.args[0]), x.shape[-1]
    sides = [(_reshaped(side).op, side.shape) for side in mask.args]
    ramps = [(o.Ramp(0, (1,)), shape) for shape in ((n, 1), (1, n))]
    return mask.op == o.Map("eq") and sides == ramps and x.args[0].shape[-2:] == (n, n)


def _product(factors: Iterable[Parities]) -> Parities:
    return reduce(lambda a, b: {p ^ q for p in a for q in b}, factors)


def _moved(parities: Parities, places: dict[int, int]) -> Parities:
    return {frozenset(places.get(axis, axis) for axis in parity) for parity in parities}


def _parities(x: Value, operands: Sequence[Parities], core: int) -> Parities:
    """The parities of `x`, from its operands'. Only the last `core` axes may be mixed or moved."""
    first = x.args[0]
    terms = [parities for arg, parities in zip(x.args, operands, strict=True) if not is_zero(arg)]
    match x.op:
        case o.Map("mul" | "div" | "neg" | "cast") if x.dtype[0] == "f":
            return _product(operands)
        case o.Broadcast() if len(operands) == 1:
            return operands[0]
        case o.Map("abs" | "sqr"):
            return {_EVEN}
        case o.Map("add" | "sub") if terms:
            return set.intersection(*terms)
        case o.Map("select") if _EVEN in operands[0] and not is_zero(first) and terms[1:]:
            return set.intersection(*terms[1:])
        case o.Transpose(order) if order[:-core] == tuple(range(x.ndim - core)):
            places = {old - x.ndim: new for new, old in enumerate(order, -x.ndim)}
            return _moved(operands[0], places)
        case o.Reshape() if [n for n in x.shape if n != 1] == [n for n in first.shape if n != 1]:
            places = dict(zip(_long_axes(first), _long_axes(x), strict=True))
            return _moved({p for p in operands[0] if p <= places.keys()}, places)
        case o.Reduce("add", axes) if all(axis >= x.ndim - core for axis in axes):
            return {p for p in operands[0] if p.isdisjoint(axis - x.ndim for axis in axes)}
        case o.MatMul() if core >= 2:
            factors = _moved(operands[0], {-1: _SUMMED}), _moved(operands[1], {-2: _SUMMED})
            return {parity for parity in _product(factors) if _SUMMED not in parity}
    return set()


def _vectors_of(call: Value, order: Sequence[Value]) -> dict[Value, Parities]:
    """The call's matrices of vectors, which reach the program through a transpose each."""
    vectors = {}
    for x in (x for x in order if isinstance(x.op, o.Transpose)):
        if (source := _reshaped(x.args[0])).args[:1] == (call,) and source.ndim == 3:
            is_by_rows = source.args[1] in call.args[3:]  # the third result of an SVD
            vectors[x] = {frozenset([-1 - is_by_rows])}
    return vectors


def _do_signs_cancel(call: Value, order: Sequence[Value], results: Sequence[Value]) -> bool:
    known = _vectors_of(call, order)
    batches = {x: x.shape[:-2] for x in known}  # of the values that the signs change
    for x in (x for x in order if x not in known and _kernel_of(x)[0] is not blocked_product):
        plain = _as_plain_product(x)
        if not (changed := [arg for arg in plain.args if _EVEN not in known[arg]]):
            known[x] = {_EVEN, frozenset([-2, -1])} if _is_diagonal(x) else {_EVEN}
            continue
        batch = batches[changed[0]]
        core = changed[0].ndim - len(batch)
        if isinstance(x.op, o.Reshape) and x.shape[-core:] == changed[0].shape[-core:]:
            known[x], batches[x] = known[changed[0]], x.shape[:-core]
            continue
        is_aligned = all(batches[arg] == batch == x.shape[: len(batch)] for arg in changed)
        operands = [known[arg] for arg in plain.args]
        known[x], batches[x] = _parities(plain, operands, core) if is_aligned else set(), batch
        if not known[x]:
            return False
    return all(_EVEN in known[x] for x in results)


def with_free_signs(results: Sequence[Value]) -> Sequence[Value]:
    """Changes, in place, each call on many small matrices to rotations if its signs cancel."""
    order = postorder(results)
    for call in order:
        kernel, options = _kernel_of(call)
        # A generalised eigenproblem has a second matrix before its results.
        if "small_shape" not in options or not isinstance(call.args[1].op, o.ResultMemory):
            continue
        count, m, n = call.args[0].shape
        has_spare_vectors = options["has_vectors"] and options.get("is_full") and m != n
        is_suited = costs.is_worth_rotating(count, (m, n)) and not has_spare_vectors
        if is_suited and _do_signs_cancel(call, order, results):
            call.op = o.Invoke(specialise(kernel, **options | {"small_shape": (m, n)}))
    return results

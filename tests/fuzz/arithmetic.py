"""Reruns one of stock's interpreted functions, node by node, with another arithmetic."""

from collections import Counter
from copy import deepcopy
from unittest.mock import patch

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.scan.op import Scan

# These Ops copy or choose entries, and round nothing. Some exist in one version of PyTensor only.
_COPYING = {
    *("Alloc", "AllocEmpty", "Eye", "Join", "MakeVector", "DeepCopyOp", "Max", "Min", "IfElse"),
    *("AdvancedSubtensor", "AdvancedSubtensor1", "ScalarFromTensor", "TensorFromScalar"),
    *("Switch", "Second", "Identity", "Neg", "Abs", "Clip", "Maximum", "Minimum"),
    *("Floor", "Ceil", "Trunc", "RoundHalfToEven", "RoundHalfAwayFromZero", "Sign"),
    *("Scan", "OpFromGraph"),  # their inner nodes have been rounded already
}
_DECIDING = (ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero, ps.Sign)
# The exact result of these is not zero if their operands are finite and not zero.
_UNDERFLOWING = {"Exp", "Erfc", "Sigmoid", "Softplus", "Log1mexp", "Mul", "TrueDiv", "Pow", "Sqr"}
_UNDERFLOWING |= {"GammaInc", "GammaIncC", "BetaInc", "Softmax"}
_OVERFLOWING = {"Add", "Exp", "Expm1", "Erfcx", "Mul", "TrueDiv", "Reciprocal", "Pow", "Sqr"}
ROUNDINGS = 2  # the most that one operation is off by
ODEINT_TOLERANCE = 1.5e-8  # SciPy's default, both absolute and relative


def _scalar_op(op):
    return getattr(op, "scalar_op", None) if type(op).__name__ == "Elemwise" else None


def _name(op):
    return type(_scalar_op(op) or op).__name__


def _is_float(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc"


def _is_whole(value):
    return (value == np.round(value)) & (abs(value) < 2**24)


def _everywhere(test, inputs):
    return np.all(np.broadcast_arrays(*(test(np.asarray(x)) for x in inputs)), 0)


class Arithmetic:
    """NumPy's own. A subclass changes what an input, a constant or an operation gives."""

    def given(self, value):
        return value

    def computed(self, node, inputs, value):
        return value

    def rerun(self, function, arguments):
        shared = [cell.data for cell in function.input_storage[len(arguments) :]]
        values = [self.given(deepcopy(x)) for x in (*arguments, *shared)]
        with np.errstate(all="ignore"):
            results = self._evaluated(function.maker.fgraph, values)
        return [np.array(x) for x in results[: len(function.maker.outputs)]]

    def _evaluated(self, fgraph, arguments):
        known = dict(zip(fgraph.inputs, arguments, strict=True))

        def value_of(x):
            if isinstance(x, Constant) and x not in known:
                known[x] = self.given(x.data)
            return known[x]

        for node in fgraph.toposort():
            inputs = [value_of(x) for x in node.inputs]
            for x, value in zip(node.outputs, self._performed(node, inputs), strict=True):
                known[x] = self.computed(node, inputs, value)
        return [value_of(x) for x in fgraph.outputs]

    def _performed(self, node, inputs):
        op, cells = node.op, [[None] for _ in node.outputs]
        destroyed = {n for places in op.destroy_map.values() for n in places}
        inputs = [deepcopy(x) if n in destroyed else x for n, x in enumerate(inputs)]
        if _name(op) == "IfElse":
            return inputs[1 : 1 + len(cells)] if inputs[0] else inputs[1 + len(cells) :]
        if isinstance(op, OpFromGraph):
            return self._evaluated(op.fn.maker.fgraph, inputs)
        if isinstance(op, Scan):
            with patch.object(op.fn, "vm", lambda: self._step(op.fn)):
                op.perform(node, inputs, cells)
        else:
            op.perform(node, inputs, cells)
        return [value for [value] in cells]

    def _step(self, function):
        arguments = [deepcopy(cell.storage[0]) for cell in function.input_storage]
        results = self._evaluated(function.maker.fgraph, arguments)
        for cell, value in zip(function.output_storage, results, strict=True):
            cell.storage[0] = deepcopy(value)
        for output, updated in (function.maker.fgraph.update_mapping or {}).items():
            function.input_storage[updated].storage[0] = deepcopy(results[output])


class Jittered(Arithmetic):
    """Inputs, constants and the results of operations are each off by a few random roundings.

    The first run is exact. Its ties stay ties in the others, since a mask or the gradient of a
    maximum would otherwise jump, and pass for ill-conditioned.
    """

    def __init__(self):
        self.rng, self.runs = np.random.default_rng(0), 0
        self.decisions, self.visits = {}, Counter()

    def rerun(self, function, arguments):
        self.visits.clear()
        try:
            return super().rerun(function, arguments)
        finally:
            self.runs += 1

    def given(self, value):
        return self._jittered(value, _is_whole(value)) if _is_float(value) else value

    def computed(self, node, inputs, value):
        op, name = node.op, _name(node.op)
        if isinstance(_scalar_op(op), ps.LogicalComparison):
            is_tie, first = self._first(node, (np.equal(*inputs), value))
            return np.where(is_tie, first, value)
        is_truncated = name == "Cast" and value.dtype.kind in "iu" and _is_float(inputs[0])
        if is_truncated or isinstance(_scalar_op(op), _DECIDING) or name == "Argmax":
            return self._first(node, value)
        if name == "Softmax":  # a probability above 1 would fail every check
            return np.minimum(self._jittered(value, False), 1)
        if not _is_float(value) or op.view_map or name in _COPYING or isinstance(op, OpFromGraph):
            return value
        if name == "DifferentialEquation" and self.runs:
            return value + ODEINT_TOLERANCE * (1 + abs(value)) * self._shifts(value)
        keeps_whole = name in ("Add", "Sub", "Mul", "Cast")  # an exponent, for one, must stay whole
        return self._jittered(value, keeps_whole and _everywhere(_is_whole, [*inputs, value]))

    def _first(self, node, decision):
        self.visits[node] += 1
        return self.decisions.setdefault((node, self.visits[node]), decision)

    def _shifts(self, value):
        return self.rng.uniform(-1, 1, value.shape)

    def _jittered(self, value, is_exact):
        if not self.runs:
            return value
        steps = np.round(ROUNDINGS * self._shifts(value))
        moved = (value + steps * np.spacing(abs(value))).astype(value.dtype)
        is_kept = is_exact | (value == 0) | ~np.isfinite(moved) | (np.sign(moved) != np.sign(value))
        return np.where(is_kept, value, moved) if value.dtype.kind == "f" else moved


class Saturating(Arithmetic):
    """A result that leaves the range of floats stops at the last one, short of 0 or infinity."""

    def computed(self, node, inputs, value):
        name = _name(node.op)
        if name not in _UNDERFLOWING | _OVERFLOWING or value.dtype.kind != "f":
            return value
        limits = np.finfo(value.dtype)
        is_ordinary = _everywhere(lambda x: np.isfinite(x) & (x != 0), inputs)
        if name in ("Sigmoid", "Exp"):  # a probability that rounds to 1 loses its complement
            is_below_one = is_ordinary & ((name == "Sigmoid") | (inputs[0] < 0))
            value = np.where(is_below_one, np.minimum(value, 1 - limits.epsneg), value)
        underflows = is_ordinary & (value == 0) & (name in _UNDERFLOWING)
        overflows = is_ordinary & np.isinf(value) & (name in _OVERFLOWING)
        value = np.where(underflows, np.copysign(limits.smallest_subnormal, value), value)
        return np.where(overflows, np.copysign(limits.max, value), value)


def _product_with_strong_zeros(a, b):
    is_plain = np.isfinite(a).all(-2) & np.isfinite(b).all(-1)
    is_plain = is_plain.reshape(-1, a.shape[-1]).all(0)
    total = a[..., is_plain] @ b[..., is_plain, :]
    for k in np.flatnonzero(~is_plain):
        column, row = a[..., :, k, None], b[..., None, k, :]
        total = total + np.where((column == 0) | (row == 0), 0, column * row)
    return total


class StrongZeros(Jittered):
    """Zero times anything is zero, and so is zero over anything."""

    def computed(self, node, inputs, value):
        name = _name(getattr(node.op, "core_op", node.op))
        if name in ("Mul", "TrueDiv"):
            factors = inputs if name == "Mul" else inputs[:1]
            has_zero = ~_everywhere(lambda x: x != 0, factors)
            value = np.where(has_zero & np.isnan(value), 0, value)
        elif name in ("Dot", "Dot22", "BatchedDot") and np.isnan(value).any():
            value = _product_with_strong_zeros(*inputs).astype(value.dtype)
        return super().computed(node, inputs, value)

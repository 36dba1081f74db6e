"""Spells out einsums and matrix products of an array of pairs, as sums of elementwise products.

A formula has one feature axis. `differences @ A` has two, so one of them is unrolled.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, Shape, Shape_i
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import op_of, squeezed, unshuffled, varying_axes
from pytensor_fastpath.rewrites.analysis.spellings import is_dot
from pytensor_fastpath.rewrites.framework.rule import Backend, Context
from pytensor_fastpath.rewrites.pairwise import costs
from pytensor_fastpath.rewrites.pairwise.operands import PairFormula, size_of

# A variable, with a letter for each of its axes.
Operand = tuple[Variable, str]
FormulaOf = Callable[[Variable], PairFormula | None]


def contracted(operands: Sequence[Operand], kept: str, dtype: str) -> Variable:
    letters = sorted({c for _, word in operands for c in word})
    aligned = (
        x.dimshuffle([word.index(c) if c in word else "x" for c in letters]) for x, word in operands
    )
    total = reduce(pt.mul, aligned).sum([n for n, c in enumerate(letters) if c not in kept])
    return total.dimshuffle([sorted(kept).index(c) for c in kept]).astype(dtype)


def unrolled(operands: Sequence[Operand], kept: str, dtype: str, features: str) -> Variable | None:
    """As `contracted`, but unrolled over one of the two feature letters, if that axis is short."""
    letter = min(features, key=kept.__contains__)
    lengths = {x.type.shape[word.index(letter)] for x, word in operands if letter in word}
    static = lengths - {None}
    if len(static) != 1 or not 0 < (count := min(static)) <= costs.MAX_TRANSFORMED:
        return None

    def at(x: Variable, word: str, n: int) -> Operand:
        if letter not in word:
            return x, word
        if x.type.shape[word.index(letter)] is None:
            x = pt.specify_shape(x, [count if c == letter else None for c in word])
        return x[(slice(None),) * word.index(letter) + (n,)], word.replace(letter, "")

    rest = kept.replace(letter, "")
    parts = [contracted([at(*x, n) for x in operands], rest, dtype) for n in range(count)]
    return pt.stack(parts, kept.index(letter)) if letter in kept else reduce(pt.add, parts)


def feature_letters(
    operands: Sequence[Operand], formula_of: FormulaOf, context: Context
) -> str | None:
    """The two letters that are not those of the pairs, if unrolling one will lead to a loop."""
    if context.backend is Backend.JAX:
        return None  # unrolled, the product takes two to four times as long on JAX
    pairs = set()
    for x, word in operands:
        if len(word) > 2:
            if (formula := formula_of(x)) is None or sorted(formula.axes) != list("ijk"):
                return None
            if (size_of(formula, "ij") or costs.HUGE) < costs.MIN_WORK:
                return None
            pairs.add(frozenset(word) - {word[formula.axes.index("k")]})
    if len(pairs) != 1:
        return None
    others = sorted({c for _, word in operands for c in word} - min(pairs))
    return "".join(others) if len(others) == 2 and are_only_reduced(operands, context) else None


def are_only_reduced(operands: Sequence[Operand], context: Context) -> bool:
    """Whether nothing needs the large operands whole, or any array that they go into."""
    large = [x for x, word in operands if len(word) > 2]
    for x in large:
        for client in context.clients(x):
            if isinstance(client.op, Elemwise | DimShuffle | Reshape):
                later = client.outputs
            elif is_dot(client) or isinstance(client.op, OpFromGraph):
                later = [y for y in client.outputs if _has_three_axes(y, context)]
            elif isinstance(client.op, CAReduce | Subtensor | Shape | Shape_i):
                later = []
            else:
                return False
            large += [y for y in later if y not in large]
    return True


def _has_three_axes(x: Variable, context: Context) -> bool:
    reshaped = (c.outputs[0] for c in context.clients(x) if isinstance(c.op, Reshape))
    return any(len(varying_axes(y)) > 2 for y in (x, *reshaped))


def matrix_product(
    node: Apply, formula_of: FormulaOf, context: Context
) -> dict[Variable, Variable]:
    """`differences @ A` or its gradient, batched by rows or with the pairs flattened."""
    [out] = node.outputs
    batch = "0123456789"[: out.ndim - 2]
    words = [batch + "ab", batch + "bc", batch + "ac"]
    operands = [_operand(x, word) for x, word in zip(node.inputs, words, strict=False)]
    if ("b" in operands[0][1].lower()) != ("b" in operands[1][1].lower()):
        return {}  # a product would broadcast where this raises
    if out.dtype not in FLOATS or not (features := feature_letters(operands, formula_of, context)):
        return {}
    axes = [c for c, n in zip(words[2], out.type.shape, strict=True) if n != 1]
    flat = {c.lower() for _, word in operands for c in word if c.isupper()}
    kept = "".join(c + c.upper() if c in flat else c for c in axes)
    if flat and len({(x.type.shape[:2], word[:2]) for x, word in operands if len(word) > 2}) > 1:
        return {}
    if (new := unrolled(operands, kept, out.dtype, features)) is None:
        return {}
    if len(kept) == len(axes):
        return {out: new.dimshuffle([kept.index(c) if c in axes else "x" for c in words[2]])}
    clients = context.clients(out)
    if all(isinstance(c.op, Reshape) and c.outputs[0].type == new.type for c in clients):
        return {client.outputs[0]: new for client in clients if None not in new.type.shape}
    return {}


def unflattened(x: Variable) -> Variable:
    """The array whose first two of three axes were merged into `x` or its transpose; else `x`."""
    source, places = unshuffled(x)
    if not isinstance(op_of(source), Reshape) or not source.ndim == len(places) == 2:
        return x
    shape = (whole := source.owner.inputs[0]).type.shape
    return whole if None not in shape and shape[2:] == source.type.shape[1:] else x


def _operand(x: Variable, word: str) -> Operand:
    """`x` without its broadcast axes. Two axes that were flattened into "a" become "aA"."""
    if (whole := unflattened(x)) is x:
        return squeezed(x), "".join(word[axis] for axis in varying_axes(x))
    pairs, features = (word[axis] for axis in unshuffled(x)[1])
    return whole, pairs + pairs.upper() + features

"""Random array programs, compiled and as written: `python -m tests.fuzz.programs --count 2000`."""

from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedInputError, NullTypeGradError, disconnected_grad
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import random_generator_type
from pytensor.tensor.shape import SpecifyShape

import pytensor_fastpath as fastpath
from tests.fusion.common import fused
from tests.fuzz import campaign
from tests.fuzz.differences import slope_difference
from tests.fuzz.excuses import EXCUSES
from tests.fuzz.oracle import Reference, difference
from tests.helpers import MODES, compiled, like, literal

# Around the widths of vectors, and the limits of unrolling.
SHORT, LONG = (1, 2, 3, 4, 5, 7, 8, 9, 12, 13), (16, 33, 47, 48, 50, 67, 130, 601)
UNARY = (
    *(pt.tanh, pt.sigmoid, pt.softplus, pt.sin, pt.cos, pt.erf, pt.arctan, pt.neg, pt.abs),
    lambda x: pt.exp(-abs(x)),
    lambda x: pt.log1p(x * x),
    lambda x: pt.gammaln(1 + abs(pt.tanh(x))),
    lambda x: pt.switch(x > 0.1, pt.sqrt(abs(x) + 1), -x),
    lambda x: pt.clip(x, -0.5, 0.7),
)
BINARY = (
    *(pt.add, pt.sub, pt.mul, pt.logaddexp),
    lambda a, b: a / (1 + b * b),
    lambda a, b: (1.5 + pt.tanh(a)) ** pt.tanh(b),
    lambda a, b: pt.maximum(a, b + 0.01),
    lambda a, b: pt.switch(a < b + 0.01, a, 2 * b),
)


class Program:
    most_entries = 30_000

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.dtype = "float32" if rng.random() < 0.1 else "float64"
        self.lengths = self.some_lengths()
        self.values, self.pool, self.roots = {}, [], []
        self.pool.append(self.given(self.shape(), is_input=True))

    def some_lengths(self):
        return [self.pick(SHORT), self.pick(SHORT + LONG), self.pick(LONG)]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, p=0.5):
        return self.rng.random() < p

    def shape(self):
        shape = [self.pick(self.lengths) for _ in range(self.pick((0, 1, 1, 1, 2, 2, 2, 3)))]
        return tuple(shape) if np.prod(shape) <= self.most_entries else self.shape()

    def held(self, data, is_input):
        data = np.asarray(data)
        if data.ndim and self.chance(0.3):
            data = np.asfortranarray(data) if self.chance() else data[::-1].copy()[::-1]
        if not is_input:
            return pt.constant(data)
        self.values[x := like(data)] = data
        return x

    def given(self, shape, is_input=False):
        data = self.rng.normal(size=shape).astype(self.dtype)
        return self.held(data, is_input or self.chance(0.6))

    def indices(self, length, shape):
        low = -length if self.chance(0.3) else 0
        data = self.rng.integers(low, length, shape).astype(self.pick(("int64", "int32", "int16")))
        return self.held(np.sort(data, 0) if shape and self.chance(0.3) else data, self.chance(0.3))

    def fitting(self, shape, broadcasts=True):
        """An earlier array, if one broadcasts to the shape, or else a new one."""

        def fits(own):
            pairs = zip(own[::-1], shape[::-1], strict=False)
            return len(own) <= len(shape) and all(n in (1, length) for n, length in pairs)

        found = [x for x in self.pool if (fits if broadcasts else shape.__eq__)(x.type.shape)]
        if found and self.chance(0.7):
            return self.pick(found)
        return self.given(tuple(1 if broadcasts and self.chance(0.2) else n for n in shape))

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def subscript(self, x):
        count, entries = self.pick(self.lengths), []
        for n in x.type.shape[: self.rng.integers(x.ndim) + 1]:
            low = int(self.rng.integers(n))
            high = int(self.rng.integers(low, n)) + 1
            options = (slice(None), slice(low, high), slice(None, None, -1), slice(low, None, 2))
            entry = self.pick((*options, low, "array", "array", "rows", "number"))
            if entry == "rows":
                entry = np.arange(count) if n == count else slice(None)
            elif isinstance(entry, str):
                entry = self.indices(n, () if entry == "number" else (count,))
            entries.append(entry)
        return tuple(entries)

    def with_shape(self, x):
        if None not in x.type.shape:
            return x
        [shape] = literal(list(self.values), [x.shape])(*self.values.values())
        return pt.specify_shape(x, shape.tolist())

    def unary(self, x):
        return self.pick(UNARY)(x)

    def binary(self, x):
        if x.ndim < 3 and self.chance(0.2):
            x = pt.expand_dims(x, int(self.rng.integers(x.ndim + 1)))
        shape = tuple(self.pick(self.lengths) if n == 1 else n for n in x.type.shape)
        shape = shape if np.prod(shape) <= self.most_entries else x.type.shape
        return self.pick(BINARY)(x, self.fitting(shape))

    def reduction(self, x):
        axes = [n for n in range(x.ndim) if self.chance(0.6)] or None
        kinds = (pt.sum, pt.sum, pt.mean, pt.max, pt.min, pt.logsumexp)
        return self.pick(kinds)(x, axis=axes, keepdims=self.chance())

    def check(self, x):
        holds = self.pick((pt.all, pt.any))(x > self.pick((-9.1, 0.1, 9.1)))
        return pt.switch(holds, x, self.unary(self.fitting(x.type.shape)))

    def softmax(self, x):
        return self.pick((pt.special.softmax, pt.special.log_softmax))(x, axis=self.axis(x))

    def running(self, x):
        return x.cumsum(self.axis(x)) if self.chance() else (1 + pt.tanh(x) / 9).cumprod(0)

    def transpose(self, x):
        return x.transpose(self.rng.permutation(x.ndim).tolist())

    def reshape(self, x):
        return x.reshape(self.pick(((-1,), x.type.shape[::-1], (x.type.shape[-1], -1))))

    def join(self, x):
        return pt.concatenate([x, self.fitting(x.type.shape, False)], self.axis(x))

    def read(self, x):
        return x[self.subscript(x)]

    def write(self, x):
        part = (pt.zeros_like(x) if self.chance(0.3) else x)[self.subscript(x)]
        values = self.fitting(self.with_shape(part).type.shape)
        return self.pick((pt.set_subtensor, pt.inc_subtensor))(part, values)

    def product(self, x):
        columns = self.pick(((), (self.pick(self.lengths),)))
        return x @ self.fitting((x.type.shape[-1], *columns), False) / x.type.shape[-1]

    def blocks(self, x):
        """A product of any size that runs in blocks of registers."""
        m, k, n = self.rng.integers(5, 48, 3).tolist()
        return x + pt.tanh(self.given((m, k), is_input=True) @ self.given((k, n)) / k).mean()

    def factor(self, x):
        k = self.pick((1, 2, 3, 5, 6, 7, 13))
        root = self.given((k, k), is_input=True)
        self.roots.append(self.values[root])
        lower = pt.linalg.cholesky(root @ root.T + np.eye(k, dtype=self.dtype))
        b = self.fitting((k, x.type.shape[0]), False)
        return pt.linalg.solve_triangular(lower, b, lower=True) + pt.log(pt.diag(lower)).sum()

    def draw(self, x):
        self.values[generator := random_generator_type()] = self.rng.spawn(1)[0]
        law = self.pick((pt.random.normal, pt.random.laplace, pt.random.gamma))
        parameter = 1.5 + pt.tanh(pt.constant(self.rng.normal(size=x.type.shape[-1:])))
        noise = law(parameter, scale=1.5, size=x.type.shape, rng=generator)
        return x + disconnected_grad(noise)

    def scan(self, x):
        state = x.type.shape[1:] if np.prod(x.type.shape[1:]) < 20 else ()
        taps = self.pick(([-1], [-1], [-2, -1], [-3, -1]))
        start = self.fitting(state if taps == [-1] else (-taps[0], *state), False)
        combine, squash = self.pick(BINARY[:4]), self.pick(UNARY[:7])

        def step(row, *others):
            *before, weight = others
            row = row if state else row.mean()
            new = squash(combine(row, before[0] * weight) / 2 + before[-1] / 4) / 2
            return new.astype(self.dtype), (new * row).sum()

        states, terms = pytensor.scan(
            step,
            x,
            [start if taps == [-1] else {"initial": start, "taps": taps}, None],
            pt.tanh(self.fitting(())),
            go_backwards=self.chance(0.2),
            return_updates=False,
        )
        return self.pick((states, states[-1], terms, states.sum(0) + terms[-1]))

    def steps(self, x):
        steps = [self.unary, self.binary, self.binary]
        if x.ndim:
            steps += [self.reduction, self.read, self.write] * 2
            steps += [self.check, self.softmax, self.running, self.transpose, self.reshape]
            steps += [self.join, self.product, self.blocks, self.factor, self.scan, self.draw]
        return steps

    def grow(self):
        x = self.pick(self.pool[-3:])
        new = self.with_shape(self.pick(self.steps(x))(x).astype(self.dtype))
        if 0 < np.prod(new.type.shape) <= self.most_entries and new.ndim <= 4:
            self.pool.append(new)

    def opened(self, outputs):
        """The same program, with no length in its types but 1."""

        def open_shape(x):
            return [n if n == 1 else None for n in x.type.shape]

        new = {x: x.type.clone(shape=open_shape(x))() for x in self.values if hasattr(x, "ndim")}
        for node in toposort(outputs):
            inputs = [new.get(x, x) for x in node.inputs]
            if isinstance(node.op, SpecifyShape):
                new[node.out] = pt.specify_shape(inputs[0], open_shape(node.out))
                continue
            for old, x in zip(node.outputs, node.op.make_node(*inputs).outputs, strict=True):
                new[old] = pt.specify_shape(x, open_shape(old)) if getattr(x, "ndim", 0) else x
        self.values = {new.get(x, x): value for x, value in self.values.items()}
        return [new.get(x, x) for x in outputs]

    @property
    def floats(self):
        return [x for x in self.values if getattr(x, "dtype", None) == self.dtype]

    def outputs(self):
        """Two arrays, and mostly the gradient of the sum of the first one's sines."""
        for _ in range(self.rng.integers(2, 9)):
            self.grow()
        outputs = [self.pool[-1], self.pick(self.pool[1:] or self.pool)]
        if self.chance():
            outputs = self.opened(outputs)
        if self.chance(0.7):
            with suppress(DisconnectedInputError, NullTypeGradError):
                cost = pt.sin(outputs[0]).sum()
                outputs += pt.grad(cost, self.floats, disconnected_inputs="ignore")
        return outputs

    def with_an_extreme(self):
        """Not in a covariance: what LAPACK makes of infinite ones varies with the library."""
        x = self.pick([x for x in self.floats if all(self.values[x] is not r for r in self.roots)])
        value = self.values[x].copy("K")
        value.flat[self.rng.integers(value.size)] = self.pick((0, np.inf, -np.inf, np.nan))
        return self.values | {x: value}


def _slope_difference(program, fn, gradients):
    def cost(*floats):
        values = program.values | dict(zip(program.floats, floats, strict=True))
        return np.sin(fn(*values.values())[0]).sum()

    point = [program.values[x] for x in program.floats]
    return slope_difference(cost, point, gradients, program.rng)


def _log_softmax(x, axis):
    """As stock's C and Numba code: beside +inf all entries are NaN, where SciPy's are -inf."""
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@patch("scipy.special.log_softmax", _log_softmax)  # PyTensor 2.38 calls it when it interprets
def _extreme_difference(program, fn, written):
    reference = Reference(written, list(program.with_an_extreme().values()))
    with suppress(np.linalg.LinAlgError):
        got, expected = fn(*reference.arguments), reference.results
        if program.roots:  # a solve's order decides which infinities meet and give NaN
            got, expected = ([x + 0 * x for x in side] for side in (got, expected))
        return difference(got, expected, reference, EXCUSES)
    return None


def fault(seed, counts, kind=Program):
    """The graph as written is the reference. Where stock's rewrites change its result, stock is."""
    with pytensor.config.change_flags(cxx="", mode=MODES["python"]):
        program = kind(seed)
        outputs, inputs = program.outputs(), list(program.values)
        arguments, is_rewritten = list(program.values.values()), program.chance(0.6)
        counts["without a gradient"] += len(outputs) == 2
        if is_cut_short := program.chance(0.25):  # a node may then have results that nothing uses
            outputs = [program.pick(outputs)]
        counts["with one output alone"] += is_cut_short
        written = Reference(literal(inputs, outputs), arguments)
        fn = compiled(inputs, outputs, "numba") if is_rewritten else fused(inputs, outputs)
        got = [np.array(x) for x in fn(*arguments)]
        if (reason := difference(got, written.results, written)) and is_rewritten:
            with fastpath.disabled():
                stock = Reference(compiled(inputs, outputs), arguments)
                reason = difference(got, stock.results, stock)
            counts["stock's own rewrites change the result alike"] += not reason
        if reason:
            return reason
        if len(got) > 2 and program.dtype == "float64":
            differs = _slope_difference(program, fn, got[2:])
            counts["finite differences " + ("differ, as in stock" if differs else "agree")] += 1
        # Stock's own rewrites move NaNs about, so only the graph as written can be held to them.
        if not is_rewritten:
            counts["extreme values"] += 1
            if reason := _extreme_difference(program, fn, written.function):
                return f"at an extreme value, {reason}"
    return None


def main(fault=fault, description=__doc__):
    parser = campaign.parser_for(description)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    return campaign.run(fault, range(arguments.seed, arguments.seed + arguments.count), arguments)


if __name__ == "__main__":
    raise SystemExit(main())

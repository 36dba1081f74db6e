"""Random array programs, fused and as written: `python -m tests.fuzz.programs --count 2000`.

Only the kernels are compiled, so a program takes a fraction of a second.
"""

import argparse
import warnings
from contextlib import suppress

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedInputError, NullTypeGradError
from pytensor.graph.fg import FunctionGraph

from tests.fusion.common import fused, kernels
from tests.helpers import MODES, assert_same, like, literal

# Around the widths of vectors, and the limits of unrolling.
SHORT, LONG = (1, 2, 3, 4, 5, 7, 8, 9, 12, 13), (16, 33, 47, 48, 50, 67, 130, 601)
MOST_ENTRIES = 30_000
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
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.dtype = "float32" if rng.random() < 0.1 else "float64"
        self.lengths = [self.pick(SHORT), self.pick(SHORT + LONG), self.pick(LONG)]
        self.values, self.pool = {}, []
        self.pool.append(self.given(self.shape(), is_input=True))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, p=0.5):
        return self.rng.random() < p

    def shape(self):
        shape = [self.pick(self.lengths) for _ in range(self.pick((0, 1, 1, 1, 2, 2, 2, 3)))]
        return tuple(shape) if np.prod(shape) <= MOST_ENTRIES else self.shape()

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
        shape = literal(list(self.values), [x.shape])(*self.values.values())[0]
        return pt.specify_shape(x, shape.tolist()) if None in x.type.shape else x

    def unary(self, x):
        return self.pick(UNARY)(x)

    def binary(self, x):
        if x.ndim < 3 and self.chance(0.2):
            x = pt.expand_dims(x, int(self.rng.integers(x.ndim + 1)))
        shape = tuple(self.pick(self.lengths) if n == 1 else n for n in x.type.shape)
        shape = shape if np.prod(shape) <= MOST_ENTRIES else x.type.shape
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

    def factor(self, x):
        k = self.pick((1, 2, 3, 5))
        root = self.given((k, k), is_input=True)
        lower = pt.linalg.cholesky(root @ root.T + np.eye(k, dtype=self.dtype))
        b = self.fitting((k, x.type.shape[0]), False)
        return pt.linalg.solve_triangular(lower, b, lower=True) + pt.log(pt.diag(lower)).sum()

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

    def grow(self):
        x = self.pick(self.pool[-3:])
        steps = [self.unary, self.binary, self.binary]
        if x.ndim:
            steps += [self.reduction, self.read, self.write] * 2
            steps += [self.check, self.softmax, self.running, self.transpose, self.reshape]
            steps += [self.join, self.product, self.factor, self.scan]
        new = self.with_shape(self.pick(steps)(x).astype(self.dtype))
        if np.prod(new.type.shape) <= MOST_ENTRIES and new.ndim <= 4:
            self.pool.append(new)

    def outputs(self):
        for _ in range(self.rng.integers(2, 9)):
            self.grow()
        outputs = [self.pool[-1], self.pick(self.pool[1:] or self.pool)]
        floats = [x for x in self.values if x.dtype == self.dtype]
        if self.chance(0.7):
            with suppress(DisconnectedInputError, NullTypeGradError):
                cost = pt.sin(outputs[0]).sum()
                outputs += pt.grad(cost, floats, disconnected_inputs="ignore")
        if self.chance(0.7):
            fgraph = FunctionGraph(list(self.values), outputs, copy_inputs=False)
            MODES["python"].excluding("inplace", "InplaceBlasOpt").optimizer.rewrite(fgraph)
            return fgraph.outputs
        return outputs


def run(seed):
    """Returns the number of kernels, and raises if an answer differs."""
    with warnings.catch_warnings(), pytensor.config.change_flags(cxx="", mode=MODES["python"]):
        warnings.simplefilter("ignore")
        program = Program(seed)
        outputs, inputs = program.outputs(), list(program.values)
        expected = literal(inputs, outputs)(*program.values.values())
        fn = fused(inputs, outputs)
        got = fn(*program.values.values())
    # A gradient may cancel to nothing, and is then as large as the rounding of its terms.
    floor = np.array([1], program.dtype)
    for pair in zip(got, expected, strict=True):
        assert pair[0].shape == pair[1].shape
        a, b = (np.append(x, floor) for x in pair)
        assert_same([a], [b], 1e-9 if program.dtype == "float64" else 2e-3)
    return len(kernels(fn))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments, faults = parser.parse_args(), 0
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        try:
            run(seed)
        except Exception as error:
            faults += 1
            print(f"seed {seed}: {type(error).__name__} {' '.join(str(error).split())[:300]}")
    print(f"{arguments.count} programs, {faults} faults")
    return bool(faults)


if __name__ == "__main__":
    raise SystemExit(main())

"""Random programs with rarer Ops, or with long loops: `python -m tests.fuzz.rare_programs`."""

import numpy as np
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import scipy.sparse
from pytensor.compile.builders import OpFromGraph
from pytensor.ifelse import ifelse
from pytensor.scan.utils import until
from pytensor.tensor import fft
from pytensor.tensor.signal import convolve1d, convolve2d

import pytensor_fastpath as fastpath
from tests.fuzz import programs
from tests.fuzz.densities import interpreting
from tests.fuzz.programs import SHORT, UNARY
from tests.helpers import compiled, foreign_sort


class RareProgram(programs.Program):
    def steps(self, x):
        if not x.ndim or self.chance(0.45):
            return super().steps(x)
        steps = [self.order, self.masks, self.counts, self.signal, self.rearrange, self.sparse]
        return [*steps, foreign_sort, *[self.branch, self.algebra, self.nested] * 2]

    def one_of(self, *options):
        return self.pick(options)()

    def order(self, x):
        axis, keys = self.axis(x), self.given(x.type.shape, is_input=True)
        table, side = pt.sort(self.given((self.pick(self.lengths),))), self.pick(("left", "right"))
        return self.one_of(
            lambda: pt.sort(x, axis),
            lambda: pt.median(x, axis),
            lambda: pt.take_along_axis(x, pt.argsort(keys, axis), axis),
            lambda: x + pt.argmax(keys, axis, keepdims=True),
            lambda: x + pt.searchsorted(table, keys, side),
        )

    def branch(self, x):
        steps = (self.unary, self.running, self.write, self.order, self.scan, self.masks)
        steps += (self.branch, foreign_sort, lambda x: x)
        a, b = (self.with_shape(self.pick(steps)(x).astype(self.dtype)) for _ in range(2))
        if a.type != b.type:
            a, b = x + a.mean(), x * b.mean()
        return ifelse(self.pick([self.given((), is_input=True), *self.pool]).sum() > 0.123, a, b)

    def masks(self, x):
        y = self.fitting(x.type.shape, False)
        mask = self.given(x.type.shape[: self.pick((1, x.ndim))]) > self.pick((-9, 0.1, 1, 9))
        chosen = self.unary(y[mask])
        return self.one_of(
            lambda: x[mask].set(chosen),
            lambda: x[mask].inc(chosen),
            lambda: x + chosen.sum(0),
            lambda: x + pt.tanh(chosen.cumsum()).sum(),
        )

    def counts(self, x):
        rows = x.type.shape[0]
        labels = abs(self.indices(4, (rows,)))
        levels, inverse, counts = pt.unique(labels, return_inverse=True, return_counts=True)
        return self.one_of(
            lambda: x + pt.repeat(x, labels, 0).sum(0),
            lambda: x + pt.tanh(pt.bincount(labels, x.reshape((rows, -1)).sum(1))).sum(),
            lambda: (x.T * counts[inverse] + levels.sum()).T,
            lambda: x + x[: pt.argmax(self.given((rows,)))].sum(0),
        )

    def signal(self, x):
        length, mode = x.type.shape[-1], self.pick(("full", "same"))
        rows = x.reshape((-1, length))
        if length < 2 or self.chance(0.3):
            return convolve1d(x, self.given((self.pick(self.lengths),)), mode=mode) / 3
        spectrum, window = fft.rfft(rows, norm="ortho"), tuple(self.rng.integers(1, 5, 2))
        return self.one_of(
            lambda: convolve2d(rows, self.given(window), mode=mode, method="direct"),
            lambda: spectrum,
            lambda: fft.irfft(pt.tanh(spectrum), norm="ortho", is_odd=length % 2 == 1),
        )

    def rearrange(self, x):
        axis, shift = self.axis(x), int(self.rng.integers(-3, 4))
        matrix = x.reshape((x.type.shape[0], -1))
        mode = self.pick(("constant", "edge", "wrap", "symmetric", "mean"))
        return self.one_of(
            lambda: pt.pad(x, self.pick((1, (0, 2))), mode=mode),
            lambda: pt.roll(x, shift, axis),
            lambda: pt.repeat(x, 2, axis),
            lambda: pt.tile(x, 2),
            lambda: pt.prod(1 + pt.tanh(x) / 9, axis),
            lambda: pt.fill_diagonal(matrix, self.given(())),
            lambda: self.pick((pt.tril, pt.triu))(matrix, shift),
            lambda: pt.diagonal(matrix),
            lambda: pt.linalg.block_diag(matrix, self.given((2, 3))),
        )

    def algebra(self, x):
        k, linalg = self.pick((1, 2, 3, 4, 5, 7, 13)), pt.linalg
        batch = self.pick(((), (), (self.pick((*SHORT, 50)),)))
        root, eye = self.given((*batch, k, k), is_input=True), np.eye(k, dtype=self.dtype)
        self.roots.append(self.values[root])
        definite, general = root @ root.mT + eye, root / k + 3 * eye
        b, (values, vectors) = self.fitting((k, x.type.shape[0]), False), linalg.eigh(definite)
        return self.one_of(
            lambda: linalg.solve(general, b, assume_a=self.pick(("gen", "tridiagonal")), b_ndim=2),
            lambda: linalg.solve(definite, b, assume_a=self.pick(("pos", "sym")), b_ndim=2),
            lambda: linalg.lu_solve(linalg.lu_factor(general), b, b_ndim=2),
            lambda: linalg.cho_solve((linalg.cholesky(definite), True), b, b_ndim=2),
            lambda: linalg.solve_discrete_lyapunov(root / (4 * k), definite) @ b,
            lambda: self.pick((linalg.inv, linalg.pinv))(general) @ b,
            lambda: linalg.expm(root / k) @ b,  # SciPy's loses three digits for `general`
            lambda: (vectors * pt.log(values)[..., None, :]) @ vectors.mT @ b,
            lambda: pt.add(*linalg.qr(general, mode="economic")) @ b,
            lambda: pt.add(*linalg.lu(root)[1:]) @ b,
            lambda: x + pt.tanh(linalg.det(general / 3)).sum() + linalg.slogdet(root)[1].sum(),
            lambda: x + linalg.svd(root, compute_uv=False).sum(),
        )

    def sparse(self, x):
        rows, layout = (
            x.type.shape[0],
            self.pick((scipy.sparse.csr_matrix, scipy.sparse.csc_matrix)),
        )
        entries = self.rng.normal(size=(self.pick(self.lengths), rows)).astype(self.dtype)
        matrix = pytensor.sparse.as_sparse_variable(layout(entries * (entries > 0.5)))
        product = self.pick((pytensor.sparse.structured_dot, pytensor.sparse.dot))
        return product(matrix, x.reshape((rows, -1)))

    def nested(self, x):
        """One of these Ops within a batch, an inner graph or a scan."""
        formulas = (
            *(pt.sort, foreign_sort),
            lambda row: ifelse(row.sum() > 0.1, pt.tanh(row), row.cumsum()),
            lambda row: row[row > 0.1].set(0.5),
            lambda row: convolve1d(row, row, mode="same"),
            lambda row: row + row[row.argmax()],
        )
        formula, stops = self.pick(formulas), self.chance()
        rows = self.with_shape(x.reshape((x.type.shape[0], -1))[:, :50])
        first = rows[0].type()

        def step(row, state):
            new = pt.specify_shape(pt.tanh(formula(row + state / 4)), first.type.shape)
            return (new.astype(self.dtype), until(row[0] > 1)) if stops else new.astype(self.dtype)

        def states():
            return pytensor.scan(step, rows, pt.zeros_like(rows[0]), return_updates=False)

        return self.one_of(
            lambda: pt.vectorize(formula, "(n)->(n)")(rows),
            lambda: OpFromGraph([first], [formula(first)], inline=self.chance())(rows[0]),
            lambda: states()[-1],
            lambda: states().sum(0),
        )


class LongProgram(RareProgram):
    """Its loops are threaded and pipelined, and its constants may fit a narrower dtype."""

    most_entries = 300_000

    def some_lengths(self):
        return [self.pick(SHORT[:5]), *[int(self.rng.integers(16_000, 100_000))] * 2]

    def held(self, data, is_input):
        data = np.asarray(data)
        if not is_input and data.dtype.kind == "f":
            coarse = (data > 0, np.round(data), np.round(900 * data), data.astype("float32"), data)
            data = np.asarray(self.pick(coarse), data.dtype)
        return super().held(data, is_input)

    def unary(self, x):
        """No `gammaln`: some entry would be near a root, where only its absolute error is small."""
        return self.pick(UNARY[:11])(x)

    def indices(self, length, shape):
        return super().indices(min(length, 2**15), shape)  # which int16 can hold

    def steps(self, x):
        steps = [self.unary, self.binary, self.binary]
        if x.ndim:
            steps += [self.reduction, self.check, self.softmax, self.join]
        # A long index beside a long slice is too large, and stock's long float32 scatters drift.
        if x.ndim == 1 and self.dtype == "float64":
            steps += [self.read, self.write]
        return steps


def fault(seed, counts):
    """Stock fails to build, differentiate or rewrite some of these programs."""
    kind = LongProgram if seed % 3 == 0 else RareProgram
    try:
        return programs.fault(seed, counts, kind)
    except Exception as error:
        with interpreting(), fastpath.disabled():
            try:
                program = kind(seed)
                outputs = program.outputs()
                compiled(list(program.values), outputs)(*program.values.values())
            except type(error):
                counts[f"refused by stock: {error!r:.70}"] += 1
                return None
        raise


if __name__ == "__main__":
    raise SystemExit(programs.main(fault, __doc__))

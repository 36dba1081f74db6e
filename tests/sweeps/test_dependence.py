"""In random graphs, an element changes only with the entries that it is said to depend on."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pytensor_fastpath.integrations.sweeps.dependence import Dependence
from pytensor_fastpath.integrations.sweeps.known import Known
from tests.helpers import LITERAL

SIDE = 4
COUNT = SIDE**2


def moves(rng, parameter):
    """Functions from two square matrices to another."""
    index, other = rng.integers(-SIDE, SIDE, (2, SIDE))
    mask = rng.permutation(COUNT).reshape(SIDE, SIDE) < SIDE
    axis = int(rng.integers(2))

    def label(x):
        return pt.cast(abs(x) * 7, "int64") % SIDE

    def cube(x, y):
        return pt.stack([x, y, x.T, y[::-1]], axis)

    return [
        lambda x, y: pt.sin(x) + y,
        lambda x, y: x.T * y[0],
        lambda x, y: x[::-1, index],
        lambda x, y: x[index, other][:, None] + pt.zeros_like(y),
        lambda x, y: x[mask] + y,
        lambda x, y: x[label(y[1])],
        lambda x, y: x[:, parameter],
        lambda x, y: x[parameter[0]] + y,
        lambda x, y: pt.take_along_axis(x, label(y), axis),
        lambda x, y: cube(x, y)[index, :, label(y[2])],
        lambda x, y: cube(x, y)[:, label(x[0]), 1],
        lambda x, y: cube(x, y)[label(y[0, 0]), :, other],
        lambda x, y: pt.constant(mask + np.eye(SIDE))[label(x), label(y)],
        lambda x, y: x.max(axis, keepdims=True) + y,
        lambda x, y: x.cumsum(axis),
        lambda x, y: pt.special.softmax(x, axis=axis),
        lambda x, y: pt.logsumexp(cube(x, y), axis=-1),
        lambda x, y: pt.concatenate([x[:, 1:], y[:, :1]], 1),
        lambda x, y: x.reshape((2, -1)).T.reshape(y.shape),
        lambda x, y: x[index].inc(y[0]),
        lambda x, y: x[1:, 2].set(y[0, :-1]),
        lambda x, y: x[label(y[0])].inc(1),
        lambda x, y: (1.0 * mask) @ x,
        lambda x, y: x @ (1.0 * mask),
        lambda x, y: x @ y,
        lambda x, y: pt.dot(1.0 * mask, x[0]) + y,
        lambda x, y: (x.reshape((2, 2, SIDE)) @ y).reshape(x.shape),
        lambda x, y: pt.stack([x[0, 1], y[2, 3], x[3, 3], pt.constant(1.0, dtype="float64")]) + y,
        lambda x, y: pt.broadcast_to(x[2], y.shape),
        lambda x, y: x + y[y > 0.5].shape[0],
        lambda x, y: x + y[:, : parameter[1] + 1].sum(1),
        lambda x, y: pt.sort(x, axis),
    ]


@pytest.mark.parametrize("seed", range(64))
def test_no_dependence_is_missed(seed):
    rng, q, parameter = np.random.default_rng(seed), pt.vector(), pt.lvector()
    choices = moves(rng, parameter)
    pool = [q.reshape((SIDE, SIDE)), pt.constant(rng.random((SIDE, SIDE)))]
    pool.append(choices[seed % len(choices)](pool[0], pool[seed // len(choices) - 1].T))
    for number in rng.integers(len(choices), size=2):
        pool.append(choices[number](*(pool[n] for n in rng.permutation(len(pool))[:2])))
    dependence = Dependence(q, Known({q: (COUNT,), parameter: (SIDE,)}))
    matrices = [dependence.of(x) for x in pool[2:]]
    function = pytensor.function([q, parameter], pool[2:], LITERAL, on_unused_input="ignore")
    for entry in 2 * list(range(COUNT)):
        values, picks = rng.random(COUNT), rng.integers(SIDE, size=SIDE)
        moved = np.where(np.arange(COUNT) == entry, rng.random(), values)
        for a, b, matrix in zip(
            function(values, picks), function(moved, picks), matrices, strict=True
        ):
            assert matrix is None or matrix.toarray()[(a != b).ravel(), entry].all()

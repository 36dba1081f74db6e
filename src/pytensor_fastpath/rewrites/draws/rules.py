"""Brings the linear algebra of a draw into the graph, where other rewrites can see it."""

from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.basic import MvNormalRV, NormalRV
from pytensor.tensor.type_other import NoneTypeT

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import has_own_rewrites
from pytensor_fastpath.rewrites.draws.kronecker import as_noisy_kronecker, correlated
from pytensor_fastpath.rewrites.draws.merging import merge_draws
from pytensor_fastpath.rewrites.draws.ops import CovarianceRoot
from pytensor_fastpath.rewrites.draws.rejection import redraw_rejected
from pytensor_fastpath.rewrites.framework.remarks import Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, rule


def _raising(x: Variable, sources: list[Variable]) -> Variable:
    """Raises where `x` holds a NaN and its sources do not."""
    is_factored = reduce(or_, (pt.isnan(source).any() for source in sources), ~pt.isnan(x).any())
    return CheckAndRaise(np.linalg.LinAlgError, "Matrix is not positive definite")(x, is_factored)


def _root(cov: Variable, is_cholesky: bool) -> Variable:
    if cov.type.shape[-2:] == (1, 1):  # stock's rewrites of a Blockwise can fail on such a matrix
        return pt.sqrt(pt.where(cov > 0, cov, np.nan) if is_cholesky else abs(cov))
    return pt.linalg.cholesky(cov) if is_cholesky else Blockwise(CovarianceRoot())(cov)


def _draws_correlated_normals(op: Any) -> bool:
    if type(op) is Scan and not has_own_rewrites(op.mode):
        return any(_draws_correlated_normals(node.op) for node in op.fgraph.apply_nodes)
    return type(op) is MvNormalRV and not op.inplace


def _factor_in_step(context: Context, body: FunctionGraph) -> None:
    """Stock then moves the root of a fixed covariance out of the scan."""
    for node in body.toposort():
        if isinstance(outcome := factor_covariance.transform(node, context), Fired):
            body.replace_all(list(zip(node.outputs, outcome.outputs, strict=True)))


@rule("draws", tracks=[MvNormalRV, Scan], stages=[Stage.BEFORE_SCANS, Stage.CANONICAL])
def factor_covariance(node: Apply, context: Context) -> Outcome:
    """multivariate_normal(mean, cov) -> mean + root(cov) @ normal()"""
    if context.backend is Backend.JAX or not _draws_correlated_normals(node.op):
        return None
    if isinstance(node.op, Scan):
        op = compat.with_rewritten_body(node.op, partial(_factor_in_step, context))
        message = "a step's covariance is factorised apart from its draws"
        return Fired(op.make_node(*node.inputs).outputs, message)
    generator, size, mean, cov = node.inputs
    rank = node.op.batch_ndim(node)
    if isinstance(size.type, NoneTypeT):
        batch = [(cov if mean.type.shape[n] == 1 else mean).shape[n] for n in range(rank)]
    else:
        batch = [size[n] for n in range(rank)]
    standard = NormalRV(dtype="float64").make_node(generator, (*batch, mean.shape[-1]), 0.0, 1.0)
    next_generator, noise = standard.outputs
    is_cholesky = node.op.method == "cholesky"
    draws_nan = context.backend is Backend.NUMBA and compat.NUMBA_DRAWS_NAN
    checked = _raising if is_cholesky and not draws_nan else lambda x, _: x
    if is_cholesky and (kronecker := as_noisy_kronecker(cov)):
        deviation = checked(correlated(noise, *kronecker), [*kronecker[0], kronecker[1]])
        message = "a covariance is a Kronecker product, so only its factors are decomposed"
    else:
        root = checked(_root(cov.astype("float64"), is_cholesky), [cov])
        if all(n == 1 for n in root.type.shape[:-2]):
            deviation = noise @ root.squeeze(tuple(range(root.ndim - 2))).T
        else:
            deviation = (root @ noise[..., None])[..., 0]
        message = "a covariance is factorised apart from its draws, and so only once if it is fixed"
    drawn = pt.specify_shape(
        (mean + deviation).astype(node.outputs[1].dtype), node.outputs[1].type.shape
    )
    return Fired([next_generator, drawn], message, [cov])


RULES = [factor_covariance, redraw_rejected, merge_draws]

"""Doubles a trajectory of PyMC's NUTS with one native call for each leapfrog step.

PyMC makes some twenty calls of NumPy for a step and its U-turn checks, which take longer than most
gradients. The arithmetic, the checks and the random numbers here are PyMC's, so the chain differs
only by rounding. A stack holds the subtrees that wait for their twins, as in a binary counter.
"""

from functools import cache, partial, wraps
from importlib import import_module
from math import exp, log1p
from typing import Any

import numpy as np

from pytensor_fastpath import switch
from pytensor_fastpath.compiler.ir.kernels import Signature
from pytensor_fastpath.compiler.runtime.programs import program_of, specialise
from pytensor_fastpath.compiler.subset.language import (
    Array,
    flat,
    result,
    simd_range,
    with_unit_stride,
)
from pytensor_fastpath.integrations.wrapping import require_parameters
from pytensor_fastpath.link.launching import launcher

# A subtree of fewer steps does not repay the arrays that it needs.
_LEAST_DEPTH = 2
_DIAGONAL = ("QuadPotentialDiag", "QuadPotentialDiagAdapt", "QuadPotentialDiagAdaptExp")
_FIELDS = (
    ("left", "right", "p_sum", "proposal", "log_size"),
    ("q", "q_grad", "energy", "logp", "index_in_trajectory"),
    ("q", "p", "v", "q_grad", "energy", "model_logp", "index_in_trajectory"),
)
# For each subtree on the stack, the sum of its momenta, its first one and its last one.
_SUM, _FIRST, _LAST = range(3)


def _merge(older: Array, newer: Array, variances: Array, are_single: Any) -> Any:
    """Appends a subtree to its twin. Tells if the whole turns, or a half with one more step."""
    whole_start, whole_end, old_start, old_end, new_start, new_end = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    for n in simd_range(variances.size):
        whole = older[_SUM, n] + newer[_SUM, n]
        old, new = older[_SUM, n] + newer[_FIRST, n], older[_LAST, n] + newer[_SUM, n]
        start, end = variances[n] * older[_FIRST, n], variances[n] * newer[_LAST, n]
        whole_start += whole * start
        whole_end += whole * end
        old_start += old * start
        old_end += old * (variances[n] * newer[_FIRST, n])
        new_start += new * (variances[n] * older[_LAST, n])
        new_end += new * end
        older[_SUM, n], older[_LAST, n] = whole, newer[_LAST, n]
    either_turns = old_start <= 0 or old_end <= 0 or new_start <= 0 or new_end <= 0
    return whole_start <= 0 or whole_end <= 0 or (either_turns and not are_single)


def _step(
    leaf: Array, q: Array, gradient: Array, midway: Array, stack: Array, mass: Array, size: Array
) -> None:
    """Ends the step that has reached `q`, and starts the next. It updates `midway` and `stack`.

    `midway` is the momentum between two positions, and `mass` the inverse mass matrix's diagonal.
    The results are the next position, the momentum at `q`, and three numbers: the kinetic energy,
    how many subtrees were merged, and whether the last of those turns.
    """
    position, force, variances, epsilon = flat(q), flat(gradient), flat(mass), size.item()
    between, subtrees = with_unit_stride(midway), with_unit_stride(stack)
    following, momentum, numbers = result(0, q.size), result(1, q.size), result(2, 3)
    top, bits, kinetic = 0, leaf.item(), 0.0
    while bits > 0:
        top += bits % 2
        bits //= 2
    for n in simd_range(q.size):
        p = between[n] + 0.5 * epsilon * force[n]
        kinetic += p * (variances[n] * p)
        momentum[n], between[n] = p, p + 0.5 * epsilon * force[n]
        following[n] = position[n] + epsilon * (variances[n] * between[n])
        for row in range(3):
            subtrees[top, row, n] = p
    merges, turns, bits = 0, False, leaf.item()
    while bits % 2 == 1 and not turns:
        turns = _merge(subtrees[top - merges - 1], subtrees[top - merges], variances, merges == 0)
        merges += 1
        bits //= 2
    numbers[0], numbers[1], numbers[2] = 0.5 * kinetic, merges, turns


@cache
def _native_step() -> Any:
    arguments = ("int64", 0), *(("float64", ndim) for ndim in (1, 1, 1, 3, 1, 0))
    return launcher(program_of(specialise(_step), Signature(arguments, (("float64", 1),) * 3)))


def _subtree(nuts: Any, tree: Any, left: Any, depth: int, epsilon: Any) -> tuple[Any, Any, bool]:
    """As `_Tree._build_subtree`: the subtree, any divergence, and whether it turns."""
    evaluate, layout = tree.integrator._logp_dlogp_func, left.q.point_map_info
    variances = tree.integrator._potential.velocity(np.ones(tree.ndim))
    midway, stack = left.p + 0.5 * epsilon * left.q_grad, np.empty((depth + 1, 3, tree.ndim))
    q = left.q.data + epsilon * (variances * midway)
    inputs = [[x] for x in (0, q, q, midway, stack, variances, epsilon)]
    step, outputs, random = _native_step(), [[None], [None], [None]], tree.rng.random
    changes: list[float] = []
    proposals: list[tuple[float, Any]] = []  # each subtree's log size, and the leaf that it chose
    first: Any = None
    last: Any = None
    turns = False
    for leaf in range(2**depth):
        try:
            logp, gradient = evaluate(q, layout)
        except ValueError:
            break
        inputs[0][0], inputs[1][0], inputs[2][0] = leaf, q, gradient
        following, p, numbers = step(inputs, outputs, outputs)
        kinetic, merges, would_turn = numbers.tolist()
        energy = kinetic - float(logp)
        if not (change := energy - tree.start_energy) < tree.Emax:
            break
        changes.append(change)
        last = chosen = leaf, q, p, gradient, energy, logp
        first, q, log_size = first or last, following, -change
        for _ in range(int(merges)):
            log_older, older = proposals.pop()
            log_both = max(log_older, log_size) + log1p(exp(-abs(log_older - log_size)))
            chosen, log_size = chosen if random() < exp(log_size - log_both) else older, log_both
        proposals.append((log_size, chosen))
        if turns := bool(would_turn):
            break

    def state(leaf: int, q: Any, p: Any, gradient: Any, energy: float, logp: Any) -> Any:
        index = left.index_in_trajectory + (leaf + 1) * (1 if epsilon > 0 else -1)
        return nuts.State(type(left.q)(q, layout), p, variances * p, gradient, energy, logp, index)

    _record(tree, changes)
    if not turns and len(changes) < 2**depth:  # PyMC repeats the failed step, and reports it
        failed, divergence, _ = tree._single_step(state(*last) if last else left, epsilon)
        return failed, divergence, divergence is None
    log_size, x = proposals[-1][0], state(*proposals[-1][1])
    proposal = nuts.Proposal(x.q, x.q_grad, x.energy, x.model_logp, x.index_in_trajectory)
    return (
        nuts.Subtree(state(*first), state(*last), stack[0, _SUM], proposal, log_size),
        None,
        turns,
    )


def _record(tree: Any, changes: list[float]) -> None:
    """Adds the steps' changes of energy to the tree's statistics."""
    log_chances = np.minimum(np.negative(changes), 0)
    tree.log_accept_sum = np.logaddexp.reduce(log_chances, initial=tree.log_accept_sum)
    tree.max_energy_change = max([tree.max_energy_change, *changes], key=abs)
    tree.n_proposals += len(changes)


def register(nuts: Any) -> None:
    stock, potentials = nuts._Tree, import_module("pymc.step_methods.hmc.quadpotential")
    require_parameters(initialise := stock.__init__, "self ndim integrator start")
    require_parameters(stock._build_subtree, "self left depth epsilon")
    if (nuts.Subtree._fields, nuts.Proposal._fields, nuts.State._fields) != _FIELDS:
        raise TypeError("the parts of a subtree have changed")
    diagonal = {getattr(potentials, name) for name in _DIAGONAL}

    def build_subtree(self: Any, left: Any, depth: int, epsilon: Any) -> Any:
        build = stock._build_subtree if depth < _LEAST_DEPTH else partial(_subtree, nuts)
        return build(self, left, depth, epsilon)

    # Other trees keep PyMC's recursion, with no hook to pass at each node.
    native = type("NativeTree", (stock,), {"__slots__": (), "_build_subtree": build_subtree})

    @wraps(initialise)
    def hook(self: Any, ndim: int, integrator: Any, start: Any, *args: Any, **options: Any) -> None:
        initialise(self, ndim, integrator, start, *args, **options)
        is_stock = (
            type(self) is stock and type(integrator) is nuts.integration.CpuLeapfrogIntegrator
        )
        if is_stock and switch.is_enabled() and type(integrator._potential) in diagonal:
            is_double = start.p.dtype == self.floatX == "float64"
            self.__class__ = native if is_double else stock

    stock.__init__ = hook

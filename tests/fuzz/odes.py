"""Compares the errors of our ODE solver and of stock's, entry by entry, against a tight solver.

`python -m tests.fuzz.odes --systems 200`

Each system is written in natural units. We and stock get it in random units, one for each state,
for each parameter and for time. The reference keeps the natural units, and differentiates by
complex steps.
"""

import argparse
import sys
import warnings
from collections import Counter
from unittest.mock import patch

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.integrate import ODEintWarning, odeint

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.odes import ops
from tests.helpers import MODES, compiled, op_paths

DRAWS = 4  # of the start and the parameters, for each system
# Stock's error passes through zero by chance, so ours may always be this part of the entry's size.
NEGLIGIBLE = 1e-8
# Across a jump in the slope, an entry that starts at zero is promised only this absolute accuracy.
AT_A_JUMP = {"infusion": 2e-12, "ramp": 2e-12}


def robertson(y, t, p, xp):
    slow, middle, fast = p[0] * y[0], p[1] * y[1] * y[2], p[2] * y[1] ** 2
    return [middle - slow, slow - middle - fast, fast]


def chain(y, t, p, xp):
    return [-p[0] * y[0], *(p[0] * (y[k] - y[k + 1]) for k in range(5))]


def absorption(y, t, p, xp):
    return [-p[0] * y[0], p[0] * y[0] - p[1] * y[1]]


def decay(y, t, p, xp):
    return [-p[0] * y[0]]


def oscillator(y, t, p, xp):
    return [y[1], p[2] * xp.cos(3 * t) - p[0] * y[0] - p[1] * y[1]]


def van_der_pol(y, t, p, xp):
    return [y[1], p[0] * (1 - y[0] ** 2) * y[1] - y[0]]


def predation(y, t, p, xp):
    return [y[0] * (p[0] - y[1]), y[1] * (y[0] - p[1])]


def epidemic(y, t, p, xp):
    return [-p[0] * y[0] * y[1], (p[0] * y[0] - p[1]) * y[1]]


def tracking(y, t, p, xp):
    return [p[0] * (xp.cos(t) - y[0])]


# Each has a slope, a typical start, typical parameters, and a typical span, which may be backward.
FAMILIES = {
    "decay": (decay, [1], [1], 5),
    "deep decay": (decay, [1], [1], 40),
    "backward growth": (decay, [1], [1], -20),
    "absorption": (absorption, [1, 0], [4, 0.3], 10),
    "chain": (chain, [1, 0, 0, 0, 0, 0], [1], 8),
    "inflow": (lambda y, t, p, xp: [p[0] - p[1] * y[0]], [0], [1, 1], 20),
    "logistic": (lambda y, t, p, xp: [p[0] * y[0] * (1 - y[0] / p[1])], [1e-4], [1, 1], 40),
    "saturation": (lambda y, t, p, xp: [-p[0] * y[0] / (p[1] + y[0])], [1], [1, 0.1], 2),
    "forced oscillator": (oscillator, [0, 0], [4, 0.1, 1], 20),
    "backward oscillator": (oscillator, [1, 0], [4, 0.1, 1], -10),
    "damped oscillator": (oscillator, [1, 0], [9, 2, 0], 20),
    "limit cycle": (van_der_pol, [2, 0], [1], 15),
    "predation": (predation, [2, 0.5], [1, 1], 15),
    "epidemic": (epidemic, [1, 1e-6], [4, 1], 15),
    "infusion": (lambda y, t, p, xp: [p[0] * (t > 0.7) * (t < 2.3) - p[1] * y[0]], [0], [1, 1], 6),
    "ramp": (lambda y, t, p, xp: [p[0] * (t > 1.1) * (t - 1.1) - p[1] * y[0]], [1], [1, 1], 6),
    "draining": (lambda y, t, p, xp: [-p[0] * xp.sqrt(y[0])], [1], [1], 1.5),
    "gompertz": (lambda y, t, p, xp: [-p[0] * y[0] * xp.log(y[0] / p[1])], [1], [1, 1e-8], 5),
    "blow-up": (lambda y, t, p, xp: [p[0] * y[0] ** 2], [1], [1], 0.5),
    "mildly stiff": (tracking, [0], [100], 5),
    "stiff tracking": (tracking, [0], [1e6], 5),
    "stiff absorption": (absorption, [1, 0], [1e5, 0.3], 10),
    "robertson": (robertson, [1, 0, 0], [0.04, 1e4, 3e7], 100),
    "relaxation": (van_der_pol, [2, 0], [200], 50),
}


def jittered(rng, values):
    return np.multiply(values, 2 ** rng.uniform(-1, 1, np.shape(values)))


def random_units(rng, count):
    """They are all one, all alike, or unrelated."""
    return 10 ** (rng.uniform(-12, 12, rng.choice([1, count])) * rng.integers(2) * np.ones(count))


def random_times(rng):
    count = rng.choice([1, 4, 20, 200])
    grids = np.linspace(0, 1, count + 1)[1:], np.geomspace(1, 1e-4, count), rng.random(count)
    return np.sort(grids[rng.integers(3)])


def reference(slope, times, start, theta, tolerance):
    """Gives each state and its derivatives, and their slopes. All are NaN after a failure."""
    n, tiny = len(start), 1e-100
    directions = np.eye(n + len(theta))
    parameters = theta[:, None] + tiny * 1j * directions[n:]

    def augmented(entries, t):
        entries = entries.reshape(n, -1)
        slopes = np.array(slope(entries[:, :1] + tiny * 1j * entries[:, 1:], t, parameters, np))
        return np.column_stack([slopes[:, 0].real, slopes.imag / tiny]).ravel()

    first = np.column_stack([start, directions[:n]]).ravel()
    # Rounding noise or a jump from zero defeats a purely relative tolerance.
    for floor in (1e-80, 1e-8, 1e-3):
        options = {"rtol": tolerance, "atol": tolerance * floor, "mxstep": 10_000}
        with warnings.catch_warnings(action="error", category=ODEintWarning):
            try:
                found = odeint(augmented, first, [0, *times], h0=1e-12 * times[0], **options)[1:]
            except ODEintWarning:
                continue
        slopes = list(map(augmented, found, times))
        return np.reshape([found, slopes], (2, len(times), n, -1))
    return np.full((2, len(times), n, first.size // n), np.nan)


def joined(states, sensitivities):
    return np.concatenate([states[..., None], sensitivities], axis=-1)


def fault(seed, family, backend, counts):
    rng = np.random.default_rng(seed)
    slope, typical_start, typical_theta, span = FAMILIES[family]
    n, times = len(typical_start), jittered(rng, span) * random_times(rng)
    y_unit, p_unit, [t_unit] = (random_units(rng, k) for k in (n, len(typical_theta), 1))
    units = y_unit[:, None] / [1, *y_unit, *p_unit]

    def system(y, t, p):
        return pt.stack(slope(y / y_unit, t / t_unit, p / p_unit, pt)) * (y_unit / t_unit)

    with fastpath.disabled():
        ode = pm.ode.DifferentialEquation(system, times * t_unit, n_states=n, n_theta=len(p_unit))
    inputs = pt.dvectors("start", "theta")
    with_gradient = compiled(inputs, ode(*inputs, return_sens=True), backend)
    without = compiled(inputs, ode(*inputs), backend)
    if any("DifferentialEquation" in path for path in op_paths(with_gradient) + op_paths(without)):
        return "the equation stays stock's"

    for draw in range(DRAWS):
        start, theta = jittered(rng, typical_start), jittered(rng, typical_theta)
        given = start * y_unit, theta * p_unit
        with patch.object(ops, "odeint", wraps=odeint) as other_solver:
            ours = joined(*with_gradient(*given)) / units
        curve = without(*given) / y_unit
        with warnings.catch_warnings(record=True, action="always") as raised:
            stock = joined(*ode._simulate(*given)) / units
        if any(warning.category is ODEintWarning for warning in raised):
            counts["solves that stock gives up"] += 1  # it leaves the later rows unwritten
            continue
        if not np.array_equal(curve, ours[..., 0], equal_nan=True):
            return f"in draw {draw}, the curve depends on whether a gradient is taken"

        # Past the edge of a domain there is no solution to compare with.
        (exact, slopes), (looser, _) = references = np.full((2, 2, *stock.shape), np.nan)
        if rows := np.isfinite(stock).all(axis=(1, 2)).sum():
            for found, tolerance in zip(references, (1e-13, 1e-12), strict=True):
                found[:, :rows] = reference(slope, times[:rows], start, theta, tolerance)

        allowed = abs(stock - exact)
        if other_solver.called:
            # This is stock's own method, whose choice of steps turns on the last bits of a slope.
            for _ in range(6):
                nearby = (x * (1 + 1e-15 * rng.normal(size=x.size)) for x in given)
                allowed = np.fmax(allowed, abs(joined(*ode._simulate(*nearby)) / units - exact))
            allowed = 10 * np.fmax.reduce(allowed)
        # An entry near a root is as large as it becomes when the time changes by its own size.
        size = abs(exact) + abs(times[:, None, None] * slopes)
        allowed = np.maximum(allowed, NEGLIGIBLE * size) + 4 * abs(looser - exact)
        allowed += 1e-15 * abs(exact[..., :1])  # A state's rounding passes into its derivatives.
        allowed += AT_A_JUMP.get(family, 0) / units
        errors, is_judged = abs(ours - exact), np.isfinite(allowed)
        counts["solves"] += 1
        counts["solves by odeint"] += other_solver.called
        counts["solves without a reference"] += not is_judged.any()
        counts["entries"] += is_judged.sum()
        if (is_worse := is_judged & ~(errors <= allowed)).any():
            at = tuple(np.argwhere(is_worse)[np.argmax((errors / allowed)[is_worse])].tolist())
            return (
                f"in draw {draw}, entry {at} of {exact[at]:.1e} is off by {errors[at]:.1e},"
                f" and in stock by {abs(stock - exact)[at]:.1e}"
            )
    return None


def faults(seeds, families=tuple(FAMILIES), backend="numba", counts=None):
    for seed in seeds:
        family = families[seed % len(families)]
        with (
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="ignore"),
            pytensor.config.change_flags(mode=MODES["python"], cxx="", on_opt_error="raise"),
        ):
            reason = fault(seed, family, backend, Counter() if counts is None else counts)
        if reason:
            yield f"seed {seed} ({family}): {reason}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1000, help="of the first system")
    parser.add_argument("--backend", choices=("numba", "cvm"), default="numba")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=tuple(FAMILIES))
    arguments, counts = parser.parse_args(), Counter()
    seeds = range(arguments.seed, arguments.seed + arguments.systems)
    for report in faults(seeds, arguments.families, arguments.backend, counts):
        counts["faults"] += 1
        print(report, flush=True)
    print(*(f"{name}: {count}" for name, count in counts.items()), sep="\n")
    print(f"{len(seeds)} systems, {counts['faults']} faults")
    return bool(counts["faults"])


if __name__ == "__main__":
    sys.exit(main())

"""Random draws, by the routines that NumPy's generators use and export."""

import ctypes
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    c_call,
    clear,
    primitive,
    result,
    simd_range,
)

# NumPy keeps what it has worked out for a binomial's parameters in less than this many words.
_BINOMIAL_WORDS = 32
# A binomial draw takes as long as this many uniform ones. Each category reads all of those.
_TRIALS_PER_BINOMIAL, _MOST_TRIALS = 24, 256
# A hash table takes up to this many words for each item that is picked, so a list is no larger.
_MOST_ITEMS_PER_PICK = 8
# This many counts are found side by side. No law that is inverted has 1e-25 beyond the second.
_BLOCK, _MOST_COUNTED = 32, 2048


class DrawParams(KernelParams):
    is_binomial: bool
    is_redraw: bool


@cache
def routine_address(name: str) -> int | None:
    library = ctypes.CDLL(import_module("numpy.random._generator").__file__)
    routine = getattr(library, f"random_{name}", None)
    return routine and ctypes.cast(routine, ctypes.c_void_p).value


@primitive
def _drawn(tracer: Any, routine: Any, dtype: Any, *arguments: Any) -> Any:
    return tracer.code.call(routine, *arguments, returns=dtype.name)


def _handed_on(generator: Array) -> Any:
    """A kernel's first result is the generator's address again, which orders the draws."""
    result(0, ())[()] = generator.item()
    return generator.item()


def draw(generator: Array, routine: Array, a: Array, b: Array, c: Array) -> None:
    """Draws once for each entry of `a`, `b` and `c`. A C routine ignores surplus parameters.

    In a redraw, `c` holds earlier draws, of which only the negative ones are replaced.
    """
    state = _handed_on(generator)
    out = result(1, a.size)
    setup = clear(np.empty(_BINOMIAL_WORDS, np.int64))
    for n in range(a.size):
        if DrawParams.is_redraw and c[n] >= 0:
            out[n] = c[n]
        elif DrawParams.is_binomial:
            out[n] = _drawn(routine.item(), out.dtype, state, a[n], b[n], setup.address)
        else:
            out[n] = _drawn(routine.item(), out.dtype, state, a[n], b[n], c[n])


def _invert_block(rests: Array, chances: Array, ratios: Array, rises: Array, counts: Array) -> None:
    """Takes the chance of each count in turn from the uniforms, until all are used up."""
    for k in range(1, _MOST_COUNTED + 2):
        share, unfinished = 1.0 / np.float64(k), 0.0
        for n in simd_range(_BLOCK):
            rest = rests[n] - chances[n]
            step = 1.0 if rest > 0 else 0.0
            rests[n], chances[n] = rest, chances[n] * (ratios[n] * share) if rest > 0 else 0.0
            ratios[n] += rises[n]
            counts[n] += step
            unfinished += step
        if unfinished == 0:
            break


def inverted(uniforms: Array, of_zero: Array, first: Array, rise: Array) -> None:
    """The counts that `vector_laws._count` describes, or -1 where the chance of zero is infinite.

    The result is -1 too for a uniform that is above all the chances, which only rounding allows.
    """
    out = result(0, uniforms.size)
    rests, chances = np.empty(_BLOCK, np.float64), np.empty(_BLOCK, np.float64)
    ratios, rises = np.empty(_BLOCK, np.float64), np.empty(_BLOCK, np.float64)
    counts = np.empty(_BLOCK, np.float64)
    for start in range(0, uniforms.size, _BLOCK):
        for n in range(_BLOCK):
            entry = min(start + n, uniforms.size - 1)
            rests[n], chances[n] = uniforms[entry], of_zero[entry]
            ratios[n], rises[n] = first[entry], rise[entry]
            counts[n] = 0.0 if of_zero[entry] < np.inf else -1.0
        _invert_block(rests, chances, ratios, rises, counts)
        for n in range(min(_BLOCK, uniforms.size - start)):
            out[start + n] = counts[n] if counts[n] <= _MOST_COUNTED else -1.0


def integers(generator: Array, routine: Array, least: Array, spans: Array, count: Array) -> None:
    """For each pair of bounds, `count` whole numbers from `least` to `least + span`."""
    state = _handed_on(generator)
    out = result(1, (least.size, count.item()))
    for n in range(least.size):
        c_call(routine.item(), state, least[n], spans[n], count.item(), 0, out[n].address)


def _count_trials(uniforms: Array, p: Array, out: Array) -> None:
    """Counts the trials that fall into each category. The last takes what `p` leaves of 1."""
    bound = 0.0
    counted = 0
    for k in range(p.size - 1):
        bound += p[k]
        below = 0
        for n in simd_range(uniforms.size):
            below += uniforms[n] < bound
        out[k] = below - counted
        counted = below
    out[p.size - 1] = uniforms.size - counted


def multinomial(generator: Array, routine: Array, fill: Array, trials: Array, p: Array) -> None:
    """NumPy's `routine` draws a binomial for each category. Few trials are quicker one by one."""
    state, categories = _handed_on(generator), p.shape[1]
    out = clear(result(1, p.shape))
    setup = clear(np.empty(_BINOMIAL_WORDS, np.int64))
    chances, uniforms = (
        clear(np.empty(categories, np.float64)),
        clear(np.empty(_MOST_TRIALS, np.float64)),
    )
    for n in range(trials.size):
        count = max(trials[n], 0)
        if count <= min(_TRIALS_PER_BINOMIAL * (categories - 1), _MOST_TRIALS):
            c_call(fill.item(), state, count, uniforms.address)
            _count_trials(uniforms[:count], p[n], out[n])
            continue
        for k in range(categories):
            chances[k] = p[n, k]
        row = out[n].address
        c_call(routine.item(), state, count, row, chances.address, categories, setup.address)


def _shuffle_all(state: Any, routine: Any, population: Any, out: Array) -> None:
    """The last entries of a Fisher-Yates shuffle, which takes NumPy's steps."""
    items = np.empty(population, np.int64)
    for n in range(population):
        items[n] = n
    for n in range(out.size):
        last = population - 1 - n
        place = c_call(routine, state, last)
        out[out.size - 1 - n] = items[place]
        items[place] = items[last]


def _slot(places: Array, place: Any) -> Any:
    """Where a hash table has this place, or room for it. A free slot holds -1."""
    slot = place & (places.size - 1)
    while places[slot] >= 0 and places[slot] != place:
        slot = (slot + 1) & (places.size - 1)
    return slot


def _shuffle_few(state: Any, routine: Any, population: Any, out: Array) -> None:
    """As `_shuffle_all`, but it stores only the items that have moved."""
    slots = 1
    while slots <= 2 * out.size:
        slots *= 2
    places, items = np.empty(slots, np.int64), np.empty(slots, np.int64)
    for n in range(slots):
        places[n] = -1
    for n in range(out.size):
        last = population - 1 - n
        place = c_call(routine, state, last)
        target, source = _slot(places, place), _slot(places, last)
        out[out.size - 1 - n] = place if places[target] < 0 else items[target]
        items[target] = last if places[source] < 0 else items[source]
        places[target] = place


def shuffled(
    generator: Array, routine: Array, rows: Array, population: Array, count: Array
) -> None:
    """In each row, `count` different numbers below `population`, in a random order."""
    state = _handed_on(generator)
    out = result(1, (rows.item(), count.item()))
    for n in range(rows.item()):
        if population.item() <= _MOST_ITEMS_PER_PICK * count.item():
            _shuffle_all(state, routine.item(), population.item(), out[n])
        else:
            _shuffle_few(state, routine.item(), population.item(), out[n])


def weighted(generator: Array, routine: Array, weights: Array, count: Array) -> None:
    """For each row of weights, `count` different places, drawn one after the other.

    The weights are the leaves of a binary tree, in which node k is the sum of 2k and 2k + 1.
    """
    state, population = _handed_on(generator), weights.shape[1]
    out = result(1, (weights.shape[0], count.item()))
    sums = np.empty(2 * population, np.float64)
    for row in range(weights.shape[0]):
        for k in range(population):
            sums[population + k] = weights[row, k]
        for k in range(population - 1, 0, -1):
            sums[k] = sums[2 * k] + sums[2 * k + 1]
        for n in range(count.item()):
            rest = sums[1] * _drawn(routine.item(), sums.dtype, state)
            node = 1
            while node < population:
                node *= 2
                if rest >= sums[node] and sums[node + 1] > 0:
                    rest -= sums[node]
                    node += 1
            out[row, n] = node - population
            sums[node] = 0
            while node > 1:
                node //= 2
                sums[node] = sums[2 * node] + sums[2 * node + 1]


def generator_seeded_from(address: int) -> Any:
    """A new generator, whose seed is the next number of the one at this address."""
    state, next_number = (ctypes.c_uint64 * 2).from_address(address)
    return np.random.default_rng(
        ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)(next_number)(state)
    )

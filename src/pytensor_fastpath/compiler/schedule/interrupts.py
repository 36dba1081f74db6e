"""Lets Ctrl-C end a long loop."""

from dataclasses import replace

from pytensor_fastpath.compiler.ir.expressions import maximum, minimum
from pytensor_fastpath.compiler.ir.lengths import Length, most
from pytensor_fastpath.compiler.ir.statements import Builder, CheckSignals, For

# Work is counted in vector instructions, of which a core runs about five in a nanosecond.
WORK_BETWEEN_SIGNALS = 2**26


def make_interruptible(code: Builder, work_per_step: Length, steps: Length) -> None:
    """Cuts the loop that `code` ends with into stretches, so that its steps hold no check."""
    if most(work_per_step) * most(steps) < WORK_BETWEEN_SIGNALS:
        return
    loop = code.body.pop()
    assert isinstance(loop, For)
    stretch = loop.step * maximum(WORK_BETWEEN_SIGNALS // work_per_step, 1)
    with code.loop("stretch", loop.start, loop.stop, stretch) as first:
        code.add(replace(loop, start=first, stop=minimum(first + stretch, loop.stop)))
        with code.when(first + stretch < loop.stop):
            code.add(CheckSignals())

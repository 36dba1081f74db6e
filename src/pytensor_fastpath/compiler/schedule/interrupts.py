"""Lets Ctrl-C end a long loop."""

from dataclasses import replace

from pytensor_fastpath.compiler.ir.expressions import minimum
from pytensor_fastpath.compiler.ir.statements import Builder, CheckSignals, For

# In vector instructions, of which a core runs about five in a nanosecond.
WORK_BETWEEN_SIGNALS = 2**26


def make_interruptible(code: Builder, work_per_step: int, steps: int) -> None:
    """Cuts the loop that `code` ends with into stretches, so that its steps hold no check."""
    if work_per_step * steps < WORK_BETWEEN_SIGNALS:
        return
    loop = code.body.pop()
    assert isinstance(loop, For)
    stretch = loop.step * max(1, WORK_BETWEEN_SIGNALS // work_per_step)
    with code.loop("stretch", loop.start, loop.stop, stretch) as first:
        code.add(replace(loop, start=first, stop=minimum(first + stretch, loop.stop)))
        code.add(CheckSignals())

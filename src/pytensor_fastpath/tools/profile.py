"""`profile`: where the seconds of a block of PyMC calls went."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytensor.graph.basic import Apply
from pytensor.graph.op import HasInnerGraph

from pytensor_fastpath import switch
from pytensor_fastpath.compiler.foreign import clocks
from pytensor_fastpath.compiler.foreign.nodes import core_op, is_stock
from pytensor_fastpath.graphs.patterns import op_name
from pytensor_fastpath.rewrites.framework.origins import defining_line, library_of, user_line
from pytensor_fastpath.tools import verdicts
from pytensor_fastpath.tools.stacks import ACTIVITIES, COMPILING, DRAWING, GRAPHS, OTHER, Tally

_MOST_NODES = 8
_LEAST_SECONDS = 0.005  # a row with less would show zeros
_NOTABLE_SHARE = 0.2  # of the block's time, from which foreign nodes lead the verdict
_ADVICE = {
    GRAPHS: (
        "building and rewriting graphs",
        "That grows with the number of operations, not with the data. Where a Python loop makes "
        "a variable for each group, write one variable with a dimension for the groups.",
    ),
    COMPILING: (
        "compiling",
        "The machine code is cached, so a second run should be quicker. If it is not, look for "
        "foreign nodes below, or in fastpath.explain().",
    ),
    DRAWING: (
        "drawing",
        "Take fewer draws, or reparameterise a model that needs many steps for each. "
        "fastpath.explain() shows what the rules did not reach.",
    ),
    OTHER: (
        "other work, such as your own code, imports, traces and diagnostics",
        "The plugin does not speed that up. Python's cProfile shows what it is.",
    ),
}
_OFF = "The plugin was off. Call fastpath.enable() before the model is compiled."
_PROCESSES = (
    "Some chains ran in other processes. All their time counts as drawing, their compiles too, and "
    "their foreign nodes were not timed. To see those, sample with cores=1."
)


class ForeignNode(NamedTuple):
    """The nodes of one Op and origin that no kernel holds."""

    operation: str
    location: str | None  # `file:line` in the user's code
    library: str | None  # the package that made them, if no line of the user's did
    seconds: float | None  # summed over threads; None if Numba ran them, which is not timed


@dataclass
class Profile:
    """The report of `profile`, which is filled in when the block ends."""

    seconds: dict[str, dict[str, float]] = field(default_factory=dict)  # by call and activity
    foreign: tuple[ForeignNode, ...] = ()
    verdict: str = "The block has not ended."

    @property
    def total(self) -> float:
        return sum(sum(row.values()) for row in self.seconds.values())

    def _sums(self) -> dict[str, float]:
        return {key: sum(row[key] for row in self.seconds.values()) for key in ACTIVITIES}

    def _share(self, seconds: float) -> str:
        return f"{min(seconds / self.total, 1):.0%}"

    def _diagnosis(self) -> str:
        sums, start = self._sums(), f"The block took {self.total:.2f} s"
        if self.total < 20 * _LEAST_SECONDS:
            return f"{start}, which is too short to divide up."
        if (foreign := sum(x.seconds or 0 for x in self.foreign)) >= _NOTABLE_SHARE * self.total:
            return (
                f"{start}, and foreign nodes took {self._share(foreign)} of it, above all "
                f"{_described(self.foreign[0])}. {verdicts.REMEDY}"
            )
        activity = max(sums, key=sums.__getitem__)
        call = max(self.seconds, key=lambda call: self.seconds[call][activity])
        what, advice = _ADVICE[activity]
        return (
            f"{start}, and {self._share(sums[activity])} of it went to {what}, "
            f"most of all in the row {call!r}. {advice}"
        )

    def __repr__(self) -> str:
        lines = [textwrap.fill(line, 100) for line in self.verdict.split("\n")]
        rows = {k: row for k, row in self.seconds.items() if sum(row.values()) >= _LEAST_SECONDS}
        if rows:
            width = max(map(len, [*rows, "seconds"]))
            lines += [
                "",
                "seconds".ljust(width) + "".join(f"{x:>11}" for x in (*ACTIVITIES, "all")),
            ]
            for call, row in (rows | {"all": self._sums()}).items():
                cells = (f"{x:11.2f}" for x in (*row.values(), sum(row.values())))
                lines.append(call.ljust(width) + "".join(cells))
        if self.foreign:
            lines += ["", "Foreign nodes, which no kernel holds (seconds are summed over threads):"]
        for node in self.foreign[:_MOST_NODES]:
            time = "compiled by Numba, and not timed"
            if node.seconds is not None:
                time = f"{node.seconds:.2f} s, {self._share(node.seconds)}"
            lines.append(f"- {_described(node)}: {time}")
        if self.foreign[_MOST_NODES:]:
            lines.append("- Others, which the field `foreign` lists.")
        return "\n".join(lines)


def _described(node: ForeignNode) -> str:
    if node.location:
        return f"{node.operation} at {Path(node.location).name}"
    return f"{node.operation} from {node.library}" if node.library else node.operation


def _grouped(seconds: Mapping[Apply, float]) -> tuple[ForeignNode, ...]:
    """The nodes by Op and origin, slowest first. Those that were not timed come last."""
    sums = defaultdict[tuple[str, str | None, str | None], float](float)
    for node, elapsed in seconds.items():
        op = core_op(node)
        line = user_line(node.outputs) or defining_line(op)  # a kernel's nodes have no trace
        is_free_view = is_stock(op) and op.view_map and not isinstance(op, HasInnerGraph)
        if not is_free_view:
            sums[op_name(op), line, None if line else library_of(op, node.outputs)] += elapsed
    ordered = sorted(sums, key=sums.__getitem__, reverse=True)
    return tuple(ForeignNode(*key, sums[key] or None) for key in ordered)


@contextmanager
def profile() -> Iterator[Profile]:
    """Print where the block's seconds went, by PyMC call, and name any foreign nodes.

    It watches the thread that enters it, and prints even if the block raises. Blocks may nest.
    """
    report, was_on = Profile(), switch.is_enabled()
    with clocks.timing() as foreign_seconds:
        tally = Tally()
        try:
            yield report
        finally:
            tally.stop()
            report.seconds, report.foreign = dict(tally.seconds), _grouped(dict(foreign_seconds))
            off = [_OFF] * (not was_on and not switch.is_enabled())
            processes = [_PROCESSES] * tally.has_waited_for_processes
            report.verdict = "\n".join([*off, report._diagnosis(), *processes])
            print(report)

"""`explain`: what the rewrites do to a model, a graph or a function."""

import html
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import explicit_graph_inputs

from pytensor_fastpath import compat
from pytensor_fastpath.activation import as_mode
from pytensor_fastpath.rewrites.framework import remarks
from pytensor_fastpath.rewrites.framework.remarks import LargeArray, Obstacle, Record, Remark
from pytensor_fastpath.tools import verdicts
from pytensor_fastpath.tools.targets import (
    as_variables,
    is_model,
    or_current_model,
    our_ops,
    rewritten,
    rewritten_for_sampling,
    stock_error,
)
from pytensor_fastpath.tools.verdicts import near

_HEADINGS = ("outcome", "rule", "operand shapes", "memory", "your code", "what")
_WRAPPED = ("f", "_pytensor_function")  # where PyMC's wrappers keep their function


@dataclass(frozen=True)
class Explanation(Sequence[Remark]):
    """A sequence of remarks, shown as a verdict and a table."""

    remarks: tuple[Remark, ...]
    verdict: str
    obstacles: tuple[Obstacle, ...] | None = None  # None if the mode fuses nothing
    largest: tuple[LargeArray, ...] = ()  # of the arrays that no rule reached

    @property
    def fired(self) -> list[Remark]:
        return [remark for remark in self.remarks if remark.fired]

    @property
    def declined(self) -> list[Remark]:
        return [remark for remark in self.remarks if not remark.fired]

    @overload
    def __getitem__(self, index: int) -> Remark: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Remark]: ...
    def __getitem__(self, index: int | slice) -> Remark | Sequence[Remark]:
        return self.remarks[index]

    def __len__(self) -> int:
        return len(self.remarks)

    def _shown(self) -> list[Remark]:
        """If all is one kernel, omits fusion's remarks and refusals without a remedy."""
        if self.obstacles != ():
            return list(self.remarks)
        return [r for r in self.remarks if r.remedy or (r.fired and r.family != "fusion")]

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for remark in self._shown():
            sizes = (remark.bytes_before, remark.bytes_after)
            yield (
                "fired" if remark.fired else "declined",
                f"{remark.family}.{remark.rule}",
                ", ".join(map(_shape, remark.shapes)),
                " -> ".join(map(_size, sizes)) if sizes != (None, None) else "",
                Path(remark.location).name if remark.location else "",
                remark.message + (f".\nRemedy: {remark.remedy}" if remark.remedy else ""),
            )
        for array in self.largest:
            what = "arrays of this size are" if array.count > 1 else "this array is"
            where = near(array.variables)
            yield (
                "unreached",
                "",
                _shape(array.shape),
                _size(array.bytes),
                Path(array.location).name if array.location else "",
                f"{where}{what} left to stock PyTensor on every call",
            )

    def __repr__(self) -> str:
        rows = list(self._rows())
        widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
        lines = [
            textwrap.fill(line, 100, subsequent_indent="  " * line.startswith("-"))
            for line in self.verdict.split("\n")
        ]
        lines += ["", "  ".join(map(str.ljust, _HEADINGS[:-1], widths)).rstrip()] * bool(rows)
        for *cells, what in rows:
            lines.append("  ".join(map(str.ljust, cells, widths)).rstrip())
            indent = " " * (widths[0] + 2)
            for part in what.split("\n"):
                lines += textwrap.wrap(part, 100, initial_indent=indent, subsequent_indent=indent)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            start = f'<{tag} style="text-align: left">'
            return f"<tr>{''.join(f'{start}{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(row(cells, "td") for cells in self._rows())
        table = f"<table>{row(_HEADINGS, 'th')}{body}</table>" if body else ""
        return "".join(f"<p>{html.escape(x)}</p>" for x in self.verdict.split("\n")) + table


def _shape(shape: remarks.Shape) -> str:
    lengths = ("n" if length is None else str(length) for length in shape if length != 1)
    return " x ".join(lengths) or "scalar"


def _size(count: int | None) -> str:
    if count is None:
        return "unknown"
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"


def explain(target: Any = None, mode: Mode | str | None = None) -> Explanation:
    """Say whether the target runs as one native program, and which rules fire or nearly do.

    `target` is a PyMC model (its log-density and gradient, as a sampler compiles them) or one or
    more PyTensor variables. These are rewritten afresh for `mode`, by default PyTensor's, but not
    compiled to machine code. For a compiled function, the report is of the compile that made it.
    Inside `with model:`, the target is that model by default.
    """
    target = or_current_model(target, "explain")
    if (function := _compiled_function(target)) is not None:
        if mode is not None:
            raise TypeError("a compiled function has its mode; pass its outputs to try another")
        return _explain_function(function.maker.fgraph)
    resolved = as_mode(mode)
    with remarks.collecting() as collected:
        rewrite = rewritten_for_sampling if is_model(target) else _rewritten_graph
        try:
            fgraph = rewrite(target, resolved)
        except Exception:
            if not is_model(target) or (error := stock_error(rewrite, target, resolved)) is None:
                raise
            return Explanation((), f"{verdicts.UNBUILDABLE}\n{type(error).__name__}: {error}")
    reported = remarks.kept(fgraph)
    reported += [r for r in dict.fromkeys(collected) if not r.fired and r not in reported]
    if (record := remarks.BY_GRAPH.get(fgraph)) is None:
        return Explanation(tuple(reported), verdicts.OFF)
    if not is_model(target):
        return _explanation("This graph", reported, record)
    reported = [*map(_naming_variables, reported), *_by_likelihood(reported, target, resolved)]
    scope = verdicts.scope(target, has_gradient=len(fgraph.outputs) > 1)
    return _explanation("The model's log-density", reported, record, *scope)


def _explanation(subject: str, reported: list[Remark], record: Record, *notes: str) -> Explanation:
    obstacles = None if record.obstacles is None else tuple(record.obstacles)
    device = [verdicts.ON_GPU] * record.fits_gpu
    device += [verdicts.NOT_FOR_GPU] * (record.is_on_gpu and record.has_small_steps)
    verdict = "\n".join([*verdicts.verdict(subject, obstacles, reported), *device, *notes])
    return Explanation(tuple(reported), verdict, obstacles, tuple(record.largest))


def _by_likelihood(reported: list[Remark], model: Any, mode: Mode) -> Iterator[Remark]:
    """Fusion's remarks for each likelihood alone, since one kernel for all would name none."""
    if any(remark.family == "fusion" for remark in reported):
        for term in (*model.observed_RVs, *model.potentials):
            with remarks.suppress_remarks():
                term_remarks = remarks.kept(rewritten_for_sampling(model, mode, term))
            for remark in term_remarks:
                if remark.family == "fusion":
                    message = f"{near([term.name])}in this likelihood alone, {remark.message}"
                    yield replace(remark, variables=(term.name,), message=message)


def _naming_variables(remark: Remark) -> Remark:
    is_kernel = remark.family == "fusion" and remark.fired
    subject = "For the model: " if is_kernel else near(remark.variables)
    return replace(remark, message=subject + remark.message)


def _compiled_function(target: Any) -> Any:
    """The target if it is a compiled function, or the one inside a wrapper from PyMC."""
    is_pymc = type(target).__module__.startswith("pymc.")
    candidates = [getattr(target, name, None) for name in _WRAPPED] if is_pymc else [target]
    return next((x for x in candidates if isinstance(x, compat.Function)), None)


def _explain_function(fgraph: FunctionGraph) -> Explanation:
    reported, record = remarks.kept(fgraph), remarks.BY_GRAPH.get(fgraph)
    if (ours := our_ops(fgraph)) and not (reported and record):  # called directly, or unpickled
        note = f"This function holds {ours} from before its compile or loading."
        return Explanation(tuple(reported), note)
    if record is None:
        note = "The plugin was off when this function was compiled, or it was copied or loaded."
        return Explanation((), note)
    return _explanation("This function", reported, record)


def _rewritten_graph(target: Any, mode: Mode) -> FunctionGraph:
    outputs = as_variables(
        target,
        "explain takes a PyMC model, a PyTensor variable, a list of variables "
        "or a compiled function",
    )
    inputs = list(explicit_graph_inputs(outputs))
    return rewritten(
        lambda mode: pytensor.function(inputs, outputs, mode=mode, accept_inplace=True), mode
    )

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
from pytensor_fastpath.rewrites.framework.remarks import LargeArray, Remark
from pytensor_fastpath.tools.targets import (
    as_variables,
    is_model,
    our_ops,
    rewritten,
    rewritten_for_sampling,
)

_HEADINGS = ("", "rule", "operands", "memory", "where", "what")
_OFF = "off, by the switch or for this mode, or for want of a C++ compiler"
_WRAPPED = ("f", "_pytensor_function")


@dataclass(frozen=True)
class Explanation(Sequence[Remark]):
    """A sequence of remarks, shown as a table."""

    remarks: tuple[Remark, ...]
    note: str | None = None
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

    def _headline(self) -> str:
        if not self.remarks:
            return f"fastpath: {self.note or 'nothing to rewrite'}"
        return f"fastpath: {len(self.fired)} fired, {len(self.declined)} declined"

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for remark in self.remarks:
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
            where = _near(array.variables)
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
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [self._headline()]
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
        return f"<p>{html.escape(self._headline())}</p>{table}"


def _near(names: Sequence[str]) -> str:
    return f"For {', '.join(map(repr, names))}: " if names else ""


def _shape(shape: remarks.Shape) -> str:
    lengths = ("?" if length is None else str(length) for length in shape if length != 1)
    return "x".join(lengths) or "scalar"


def _size(count: int | None) -> str:
    if count is None:
        return "?"
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"


def explain(target: Any, mode: Mode | str | None = None) -> Explanation:
    """Report which rules fire, which nearly do, and the largest arrays that none reaches.

    `target` is a PyMC model (its log-density and gradient, as a sampler compiles them) or one or
    more PyTensor variables. These are rewritten afresh for `mode`, by default PyTensor's, but not
    compiled to machine code. For a compiled function, the report is of the compile that made it.
    """
    if (function := _compiled_function(target)) is not None:
        if mode is not None:
            raise TypeError("a compiled function has its mode; pass its outputs to try another")
        return _explain_function(function.maker.fgraph)
    resolved = as_mode(mode)
    with remarks.collecting() as heard:
        fgraph = (rewritten_for_sampling if is_model(target) else _rewritten_graph)(
            target, resolved
        )
    found = remarks.kept(fgraph)
    found += [remark for remark in dict.fromkeys(heard) if not remark.fired and remark not in found]
    if (record := remarks.BY_GRAPH.get(fgraph)) is None:
        return Explanation(tuple(found), _OFF)
    if is_model(target):
        found = [*map(_naming_variables, found), *_by_likelihood(found, target, resolved)]
    return Explanation(tuple(found), largest=tuple(record.largest))


def _by_likelihood(found: list[Remark], model: Any, mode: Mode) -> Iterator[Remark]:
    """A kernel may hold all of a model, and no names, so each likelihood is fused once alone."""
    if any(remark.family == "fusion" for remark in found):
        for term in (*model.observed_RVs, *model.potentials):
            with remarks.suppress_remarks():
                own = remarks.kept(rewritten_for_sampling(model, mode, term))
            for remark in own:
                if remark.family == "fusion":
                    message = f"{_near([term.name])}taken alone, {remark.message}"
                    yield replace(remark, variables=(term.name,), message=message)


def _naming_variables(remark: Remark) -> Remark:
    is_kernel = remark.family == "fusion" and remark.fired
    subject = "For the model: " if is_kernel else _near(remark.variables)
    return replace(remark, message=subject + remark.message)


def _compiled_function(target: Any) -> Any:
    """Also from PyMC's wrappers, which `compile_logp` and `logp_dlogp_function` return."""
    is_pymc = type(target).__module__.startswith("pymc.")
    candidates = [getattr(target, name, None) for name in _WRAPPED] if is_pymc else [target]
    return next((x for x in candidates if isinstance(x, compat.Function)), None)


def _explain_function(fgraph: FunctionGraph) -> Explanation:
    record = remarks.BY_GRAPH.get(fgraph)
    note = None
    if ours := our_ops(fgraph):  # from direct use, or another process
        note = f"this function holds {ours} from before its compile or loading"
    elif record is None:
        note = "off when this function was compiled, or it was copied or loaded"
    return Explanation(tuple(remarks.kept(fgraph)), note, tuple(record.largest if record else ()))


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

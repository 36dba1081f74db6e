"""`explain`: what the rewrites do to a model, a graph or a function."""

import html
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph

from pytensor_fastpath import compat, remarks
from pytensor_fastpath.activation import as_mode
from pytensor_fastpath.remarks import Remark
from pytensor_fastpath.tools.targets import as_variables, is_model, logp_and_gradients, our_ops

_HEADINGS = ("", "rule", "operands", "memory", "where", "what")
_WRAPPED = ("f", "_pytensor_function")


@dataclass(frozen=True)
class Explanation(Sequence[Remark]):
    """A sequence of remarks, shown as a table."""

    remarks: tuple[Remark, ...]
    note: str | None = None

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
    """Report which rules fire, and which nearly do, with the reason and the remedy.

    `target` is a PyMC model (its log-density and gradient are examined) or one or more PyTensor
    variables. These are rewritten afresh for `mode`, by default PyTensor's, but not compiled to
    machine code. For a compiled function, the report is of the compile that made it.
    """
    if (function := _compiled_function(target)) is not None:
        if mode is not None:
            raise TypeError("a compiled function has its mode; pass its outputs to try another")
        return _explain_function(function.maker.fgraph)
    resolved = as_mode(mode)
    with remarks.collecting() as found:
        fgraph = FunctionGraph(outputs=_outputs(target), clone=True)
        # In-place rewrites come after ours, and need a real compile to guard the inputs.
        with pytensor.config.change_flags(mode=resolved):
            resolved.excluding("inplace").optimizer.rewrite(fgraph)
    off = fgraph not in remarks.BY_GRAPH
    return Explanation(tuple(found), "off, by the switch or for this mode" if off else None)


def _compiled_function(target: Any) -> Any:
    """Also from PyMC's wrappers, which `compile_logp` and `logp_dlogp_function` return."""
    is_pymc = type(target).__module__.startswith("pymc.")
    candidates = [getattr(target, name, None) for name in _WRAPPED] if is_pymc else [target]
    return next((x for x in candidates if isinstance(x, compat.Function)), None)


def _explain_function(fgraph: FunctionGraph) -> Explanation:
    found = remarks.BY_GRAPH.get(fgraph)
    note = None
    if ours := our_ops(fgraph):  # from `model.logp()`, direct use, or another process
        note = f"this function holds {ours} from before its compile or loading"
    elif found is None:
        note = "off when this function was compiled, or it was copied or loaded"
    return Explanation(tuple(found or ()), note)


def _outputs(target: Any) -> list[Variable]:
    if is_model(target):
        return logp_and_gradients(target)
    return as_variables(
        target,
        "explain takes a PyMC model, a PyTensor variable, a list of variables "
        "or a compiled function",
    )

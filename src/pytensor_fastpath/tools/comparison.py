"""How far the plugin's results are from stock's, and the verdict. Works on NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# A result within this many times its rounding noise counts as a sum that cancelled to zero.
_ALL_NOISE = 100


@dataclass(frozen=True)
class Verification:
    """Errors are relative to each array's largest magnitude. Pairs of seconds are (off, on)."""

    value_error: float
    gradient_error: float | None  # None if there is no gradient
    tolerance: float
    mended: int  # entries that are NaN in stock, and finite with the plugin
    unchecked: int  # other entries that are not finite in stock
    call_seconds: tuple[float, float]
    compile_seconds: tuple[float, float]  # including the first call
    conclusive: bool = True  # stock gives a finite value to compare with
    notes: tuple[str, ...] = ()

    @property
    def _is_close(self) -> bool:
        return max(self.value_error, self.gradient_error or 0) <= self.tolerance

    @property
    def agrees(self) -> bool:
        return self._is_close and self.conclusive

    @property
    def speed_up(self) -> float:
        return self.call_seconds[0] / self.call_seconds[1]

    def __repr__(self) -> str:
        verdict = "agree" if self.agrees else "CANNOT BE COMPARED" if self._is_close else "DISAGREE"
        gradient = "none" if self.gradient_error is None else f"{self.gradient_error:.1e}"
        calls, compiles = [1e6 * s for s in self.call_seconds], self.compile_seconds
        lines = [
            f"fastpath: off and on {verdict}",
            f"largest error  value {self.value_error:.1e}, gradient {gradient}",
            f"a call         off {calls[0]:.1f} µs, on {calls[1]:.1f} µs: {self.speed_up:.1f}x",
            f"compiling      off {compiles[0]:.1f} s, on {compiles[1]:.1f} s",
        ]
        if not self.conclusive:
            lines.append("Stock gives no finite value at this point.")
        if self.mended:
            lines.append(f"{self.mended} entries are NaN only with the plugin off")
        if self.unchecked:
            lines.append(f"{self.unchecked} entries are NaN or infinite; try other values")
        return "\n".join([*lines, *self.notes])


class Difference(NamedTuple):
    error: float
    noise: float = 0  # how far stock's own result moves with rounding, on the same scale
    compared: int = 0  # entries that are finite in stock
    mended: int = 0
    unchecked: int = 0


def difference(on: Any, off: Any, nearby: Sequence[Any], epsilon: float) -> Difference:
    """`nearby` are stock's results for inputs that differ by rounding."""
    if (on.shape, on.dtype) != (off.shape, off.dtype):
        return Difference(np.inf)
    if off.dtype.kind not in "fc":
        return Difference(0 if (on == off).all() else np.inf, compared=off.size)
    finite, infinite = np.isfinite(off), np.isinf(off)
    mended = int((np.isfinite(on) & np.isnan(off)).sum())
    counts = int(finite.sum()), mended, int((~finite).sum()) - mended
    if not np.isfinite(on[finite]).all() or (on[infinite] != off[infinite]).any():
        return Difference(np.inf, 0, *counts)
    # Compare the nearby results only with each other, as `off` may sit at a discontinuity.
    others = [x[finite] for x in nearby if x.shape == off.shape]
    noise = max((_largest(x - others[0]) for x in others[1:]), default=0)
    scale = _largest(off[finite])
    if scale <= _ALL_NOISE * noise:
        scale = noise / epsilon or 1  # the size of the terms that cancelled
    return Difference(_largest(on[finite] - off[finite]) / scale, noise / scale, *counts)


def _largest(x: Any) -> float:
    return float(np.abs(x[~np.isnan(x)]).max(initial=0))

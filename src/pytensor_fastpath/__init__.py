"""Graph rewrites that make readable PyTensor and PyMC models run like hand-tuned ones.

Importing the package switches them on.
"""

import warnings
from typing import Any, NoReturn

from pytensor_fastpath import support, switch
from pytensor_fastpath.switch import disable, disabled, is_enabled

__all__ = [
    "disable",
    "disabled",
    "enable",
    "equal_pairs",
    "explain",
    "freeze",
    "gather",
    "is_enabled",
    "map_sum",
    "mode",
    "profile",
    "reverse_cumsum",
    "scatter_add",
    "sqdist",
    "verify",
]

_obstacle = support.obstacle()
_import_error: Exception | None = None

try:
    from pytensor_fastpath import activation
    from pytensor_fastpath.activation import mode
    from pytensor_fastpath.compiler.codegen import abi
    from pytensor_fastpath.rewrites.cumulative.ops import reverse_cumsum
    from pytensor_fastpath.rewrites.joins.ops import equal_pairs
    from pytensor_fastpath.rewrites.loops.functions import map_sum
    from pytensor_fastpath.rewrites.pairwise.functions import sqdist
    from pytensor_fastpath.rewrites.products.functions import gather, scatter_add
    from pytensor_fastpath.stored import modules as former_modules
    from pytensor_fastpath.tools.explain import explain
    from pytensor_fastpath.tools.freeze import freeze
    from pytensor_fastpath.tools.profile import profile
    from pytensor_fastpath.tools.verify import verify

    former_modules.install()
    activation.support_our_ops()
except Exception as error:
    # With `autoload`, raising here would make `import pytensor` fail.
    _obstacle = _obstacle or f"pytensor-fastpath fails to load with this PyTensor ({error!r})"
    _import_error = error


def _unavailable(*arguments: Any, **options: Any) -> NoReturn:
    raise RuntimeError(f"{_obstacle}, so it cannot run") from _import_error


def enable() -> None:
    """Apply the rewrites to every graph compiled from now on, even on an unsupported version."""
    if _import_error is not None:
        _unavailable()
    activation.install()
    switch.enable()


def _start() -> bool:
    wanted = switch.requested()
    if _import_error is not None:
        globals().update({name: _unavailable for name in __all__ if name not in globals()})
    # The user can override an untested version, but not a failed import or self-test.
    fatal = _obstacle if _import_error is not None else abi.obstacle()
    if fatal is None and (_obstacle is None or wanted):
        activation.install()
        if wanted is not False:
            switch.enable()
    if wanted is not False and not is_enabled():
        force = " To force it on, set PYTENSOR_FASTPATH=1 or call pytensor_fastpath.enable()."
        warnings.warn(
            f"{fatal or _obstacle}, so it stays off. Nothing gets faster, and"
            f" {support.KRONECKER_LOSS}.{force if fatal is None else ''}",
            stacklevel=3,
        )
    return is_enabled()


# A reload, as by `%reload_ext`, must not warn again.
_on_at_import: bool = globals()["_on_at_import"] if "_on_at_import" in globals() else _start()


def load_ipython_extension(shell: object) -> None:
    """`%load_ext pytensor_fastpath` leaves the switch as a first import does."""
    (switch.enable if _on_at_import else disable)()


def unload_ipython_extension(shell: object) -> None:
    disable()

"""Gives each pass its place among PyTensor's rewrites."""

from functools import cache

from pytensor.compile.mode import Mode, get_mode, optdb
from pytensor.graph.rewriting.db import RewriteDatabaseQuery

from pytensor_fastpath.compiler.codegen import abi
from pytensor_fastpath.integrations import hooks
from pytensor_fastpath.integrations.jax_data import FixConstants
from pytensor_fastpath.ops.labels import translation  # noqa: F401 (importing it registers the translations
from pytensor_fastpath.rewrites.data.hoisting import Hoist, Release
from pytensor_fastpath.rewrites.data.open_rows import SetAside
from pytensor_fastpath.rewrites.families import RULES
from pytensor_fastpath.rewrites.framework.decomposition import Decompose, DecomposePlaceholders
from pytensor_fastpath.rewrites.framework.passes import (
    FORCED,
    ClaimDatabase,
    RulePass,
    StageDatabase,
)
from pytensor_fastpath.rewrites.framework.rule import Stage
from pytensor_fastpath.rewrites.framework.survey import Survey

# Stock: scans at 0.05, canonicalize at 1, stabilize at 1.5, scans again up to 1.62, BLAS at 1.7,
# specialize at 2, and in-place rewrites from 50 to 70.
POSITIONS = {
    Stage.BEFORE_SCANS: 0.02,
    Stage.BEFORE_FOLDING: 0.85,
    Stage.CANONICAL: 1.64,
    Stage.BEFORE_BLAS: 1.66,
    Stage.BEFORE_FUSION: 9.5,
    Stage.FUSION: 9.6,
    Stage.AFTER_INPLACE: 80,
}
# The passes over whole graphs. Stock folds its last constants at 3, and fuses from 48.
PASSES = {
    "fix_constants": (FixConstants, -0.5),
    "hoist_data": (Hoist, 1.63),
    "release_data": (Release, 9.55),
    "set_data_aside": (SetAside, 9.56),
    "survey": (Survey, 9.7),
    "linker": (ClaimDatabase, 200),
}


def as_mode(mode: Mode | str | None, argument: str = "mode") -> Mode:
    if not isinstance(resolved := get_mode(mode), Mode):
        raise TypeError(f"{argument} must be a Mode or the name of one, not {type(mode).__name__}")
    return resolved


def mode(base: Mode | str | None = None) -> Mode:
    """A mode that applies the rewrites even while the switch is off.

    `base` is a mode or the name of one, and by default PyTensor's default mode.
    """
    resolved = as_mode(base, "base")
    if not isinstance(resolved.provided_optimizer, RewriteDatabaseQuery):
        raise TypeError("base must select its rewrites by tags; this mode has its own rewriter")
    install()
    return resolved.including(FORCED)


@cache  # once, even if the package is reloaded
def support_our_ops() -> None:
    """Registers what our Ops need. A graph may hold them whatever the switch, tags and versions."""
    always = ("fast_run", "fast_compile", "minimum_compile")
    optdb.register("fastpath_decompose", Decompose(), *always, position=0.01)
    optdb.register("fastpath_placeholders", DecomposePlaceholders(), *always, position=0.03)
    hooks.install(is_for_our_ops=True)


@cache
def install() -> None:
    """Registers the passes, and the hooks that they need."""
    if reason := abi.obstacle():
        raise RuntimeError(f"{reason}, so it cannot run")
    for stage, position in POSITIONS.items():
        name = f"fastpath_{stage.name.lower()}"
        optdb.register(name, StageDatabase(stage, RULES), "fast_run", "fastpath", position=position)
    for name, (rewriter, place) in PASSES.items():
        optdb.register(f"fastpath_{name}", rewriter(), "fast_run", "fastpath", position=place)
    # Samplers canonicalize before they compile, which would fold the `eye(k)` of a Potential.
    # Without a mode's tags, this runs only where canonicalize is asked for by name.
    optdb["canonicalize"].register("fastpath_model", RulePass(Stage.MODEL, RULES))
    hooks.install(is_for_our_ops=False)

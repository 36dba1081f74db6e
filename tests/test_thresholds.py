"""Each threshold has a case in `benchmarks/crossover.py`, and decides how that case is compiled."""

import re
import sys
from collections import Counter
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytensor
import pytest

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from pytensor_fastpath.activation import as_mode
from pytensor_fastpath.compiler.frontend import graph_programs
from pytensor_fastpath.compiler.runtime import programs
from pytensor_fastpath.tools.targets import rewritten
from tests.helpers import MODES, fused_nodes

with patch.object(sys, "path", [str(Path(__file__).parents[1] / "benchmarks"), *sys.path]):
    crossover = import_module("crossover")

SLOW = (
    *("pairwise.HUGE", "pairwise.LONG_ROW", "gaussian.WIDE_BLOCKS", "gaussian.MAX_SORTED"),
    *("likelihoods.MAX_FACTORISED", "products.NEVER_FOLDED", "compiler.frontend.LARGEST_FACTOR"),
    *("loops.MAX_COPIED", "loops.MAX_COPIED_ON_C"),
)


def test_every_threshold_has_a_crossover_benchmark():
    root = Path(fastpath.__file__).parent
    thresholds = {
        ".".join([*path.parent.relative_to(root).parts, name]).removeprefix("rewrites.")
        for path in root.rglob("costs.py")
        for names in re.findall(r"^([A-Z_, ]+) = \d", path.read_text(), re.MULTILINE)
        for name in names.split(", ")
    }
    assert thresholds == set(crossover.CROSSOVERS)


def rewritten_nodes(build, backend):
    """The Ops and result types that the rules leave. Nothing is compiled to machine code."""
    inputs, outputs, _ = build()
    mode = as_mode(MODES[backend])
    fgraph = rewritten(lambda mode: pytensor.function(inputs, outputs, mode=mode), mode)
    fn = SimpleNamespace(maker=SimpleNamespace(fgraph=fgraph))
    return Counter((type(node.op), *(x.type for x in node.outputs)) for node in fused_nodes(fn))


def generated_code(build, backend):
    """What JAX traces, or else the cache keys of the kernels that one call asks for."""
    inputs, outputs, values = build()
    if backend == "jax":
        jitted = pytensor.function(inputs, outputs, mode="JAX").vm.jit_fn
        return re.findall(r"stablehlo\.\w+", jitted.lower(*values).as_text())
    with (
        patch.object(graph_programs, "Version", wraps=programs.Version) as translated,
        patch.object(programs, "_kernel_program", wraps=programs._kernel_program) as written,
    ):
        pytensor.function(inputs, outputs, mode=MODES[backend])(*values)
    return {repr(call.args[0]) for call in translated.call_args_list + written.call_args_list}


@pytest.mark.compiles
@pytest.mark.slow(*SLOW)
@pytest.mark.parametrize("name", crossover.CROSSOVERS)
def test_moving_a_threshold_changes_its_case(name):
    if name.startswith("fusion.PER_") and compat.VERSION < (3,):
        pytest.skip("this PyTensor rewrites a scan's step only while Numba compiles it")
    (backend, *_), build, sizes = crossover.CROSSOVERS[name]

    def outcome(observe, size, value):
        with crossover.moved(name, value):
            return observe(partial(build, *size), backend)

    least, most = crossover.extremes(name)
    for observe, size in product((rewritten_nodes, generated_code), sizes):
        if (at_least := outcome(observe, size, least)) != outcome(observe, size, most):
            assert outcome(observe, size, least) == at_least, "it differs from run to run anyway"
            return
    pytest.fail("every size compiles to the same code, wherever the threshold is")

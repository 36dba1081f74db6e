"""Run PyTensor's or PyMC's own tests with the plugin, and list where it changes their outcome.

    python tests/upstream.py CHECKOUT [PYTEST ARGUMENTS]

The checkout's tests run against the installed package. Failures run again without the plugin.
The status is 0 if the only differences are tests of nodes, buffers or an error's wording.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

# These tests fail at a statement that expects what `docs/guarantees.md` does not promise.
NOT_PROMISED = {
    ("test_borrow_output", "four == 4"): "a borrowed output is not overwritten",
    ("test_in_mutable", "not np.array_equal"): "a mutable input is not overwritten",
    ("test_shared_mutable", "mutable=True"): "a mutable input is not overwritten",
    ("test_copy_delete_updates", "with ctx"): "no update is in place, so none is warned of",
    ("test_deepcopy_trust_input", "pytest.raises"): "a Python float serves as a trusted buffer",
    ("test_wishart_no_cholesky_in_model_logp", "assert contains"): "a node is inside a kernel",
    ("test_change_specify_shape_size_multivariate", "raises"): "the error names more lengths",
    ("test_vectorize_over_posterior_matches_sample", ".mean(axis"): "a seed gives other numbers",
    ("test_elemwise_update_different_scales", ".mean(("): "a seed gives other numbers",
}
# Any other must have read a compiled graph, and fail where it counts or picks the nodes.
READS_A_GRAPH = re.compile(r"toposort\(|apply_nodes|\.fgraph|scan_nodes_from_fct")
PICKS_NODES = re.compile(r"\.op\b|topo|nodes?\b|\bn(b|um)?_scans?\b|\bscans\b|\bops\b")
COMPARES_NUMBERS = re.compile(r"allclose|array_equal|almost_equal|\.eval\(|verify_grad")

# A pytest plugin that records failures by test, and keeps only the listed tests if there is a list.
RECORDER = """
import json
import os
from pathlib import Path

import pytest

def pytest_collection_modifyitems(items):
    if wanted := os.environ.get("WANTED"):
        names = set(Path(wanted).read_text().splitlines())
        items[:] = [item for item in items if item.nodeid in names]

@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if report.failed and call.excinfo:
        place = (call.excinfo.traceback.filter(call.excinfo) or call.excinfo.traceback)[-1]
        if Path(place.path).is_relative_to(Path("tests").resolve()):
            report.statement, report.before = str(place.statement), str(place.getsource())
        report.error = " ".join(call.excinfo.exconly().split())[:200]
    return report

def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.failed or report.when == "call"):
        details = [getattr(report, name, "") for name in ("error", "statement", "before")]
        with open(os.environ["OUTCOMES"], "a") as file:
            print(json.dumps([report.nodeid, report.failed, *details]), file=file)
"""


class Outcome(NamedTuple):
    has_failed: bool
    error: str = ""
    statement: str = ""  # the one that raised, if it is the test's own and not a library's
    before: str = ""  # its function's source, up to there


def excuse(test, outcome):
    """Why a failure says nothing about results. None if it may."""
    name = test.partition("[")[0].rpartition("::")[2]
    for (known, statement), reason in NOT_PROMISED.items():
        if name == known and statement in outcome.statement:
            return reason
    picks_nodes = READS_A_GRAPH.search(outcome.before) and PICKS_NODES.search(outcome.statement)
    if picks_nodes and not COMPARES_NUMBERS.search(outcome.statement):
        return "it looks for a node that is now inside a kernel"
    return None


def outcomes(directory, arguments, plugin, wanted=""):
    log = directory / f"outcomes_{plugin}"
    log.touch()
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "recorder", *arguments]
    command += ["--continue-on-collection-errors", *(["-p", "pytensor_fastpath"] * plugin)]
    # Loading the plugin fixes PyTensor's flags before the checkout's conftest can set them.
    flags = f"{os.environ.get('PYTENSOR_FLAGS', '')},on_opt_error=raise,on_shape_error=raise"
    environment = os.environ | {
        "PYTENSOR_FLAGS": flags,
        "OUTCOMES": str(log),
        "WANTED": str(wanted),
    }
    subprocess.run(command, cwd=directory, env=environment, check=False)
    rows = map(json.loads, log.read_text().splitlines())
    return {test: Outcome(*details) for test, *details in rows}


def main(checkout, *arguments):
    if not (tests := Path(checkout, "tests")).is_dir():
        sys.exit(f"{checkout} has no folder of tests")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shutil.copytree(tests, directory / "tests")  # apart from its package, which would win
        if (settings := Path(checkout, "conftest.py")).exists():
            shutil.copy(settings, directory)
        (directory / "recorder.py").write_text(RECORDER)
        on = outcomes(directory, arguments, True)
        failed = [test for test, outcome in on.items() if outcome.has_failed]
        (wanted := directory / "wanted").write_text("\n".join(failed))
        off = outcomes(directory, arguments, False, wanted) if failed else {}
    differences = [test for test in failed if not off.get(test, Outcome(False)).has_failed]
    faults = [test for test in differences if not excuse(test, on[test])]
    for test in differences:
        if test in faults:
            print(f"only with the plugin: {test}: {on[test].error}")
        else:
            print(f"expected: {test}: {excuse(test, on[test])}")
    common, expected = len(failed) - len(differences), len(differences) - len(faults)
    print(f"{len(on)} tests; {common} fail either way; {expected} expected; {len(faults)} differ")
    return bool(faults) or not on


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)

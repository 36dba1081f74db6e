"""Run PyTensor's or PyMC's own tests with the plugin, and list where it changes their outcome.

    python tests/upstream.py CHECKOUT [PYTEST ARGUMENTS]

The checkout's tests run against the installed package. Failures run again without the plugin.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# A pytest plugin that records failures by test, and keeps only the listed tests if there is a list.
RECORDER = """
import os
from pathlib import Path

def pytest_collection_modifyitems(items):
    if wanted := os.environ.get("WANTED"):
        names = set(Path(wanted).read_text().splitlines())
        items[:] = [item for item in items if item.nodeid in names]

def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.failed or report.when == "call"):
        reason = report.longreprtext.strip().splitlines()[-1:] if report.failed else []
        with open(os.environ["OUTCOMES"], "a") as file:
            print(report.outcome, report.nodeid, *reason, sep="\\t", file=file)
"""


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
    rows = (line.split("\t", 2) for line in log.read_text().splitlines())
    return {name: (outcome, *reason) for outcome, name, *reason in rows}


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
        failed = [test for test, (outcome, *_) in on.items() if outcome == "failed"]
        (wanted := directory / "wanted").write_text("\n".join(failed))
        off = outcomes(directory, arguments, False, wanted) if failed else {}
    differences = [test for test in failed if off.get(test, ("",))[0] != "failed"]
    for test in differences:
        print("only with the plugin:", test, *on[test][1:])
    common = len(failed) - len(differences)
    print(f"{len(on)} tests; {common} fail either way; {len(differences)} differ")
    return bool(differences) or not on


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)

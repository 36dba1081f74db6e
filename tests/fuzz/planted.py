"""Shows that the fuzzers can fail: `python -m tests.fuzz.planted`.

It plants one small fault at a time in a copy of the source, and runs a fuzzer until it reports one.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src" / "pytensor_fastpath"
PROGRAMS = "tests.fuzz.programs --count 500"
MODELS = "tests.fuzz.densities --models 100 --backend numba"
GRAPHS = "tests.fuzz --graphs 400 --families "
# The file, what it says, what it is made to say, and the fuzzer that should notice.
FAULTS = [
    (
        "compiler/schedule/lanes.py",
        "for n in range(self.count):",
        "for n in range(self.width):",
        PROGRAMS,
    ),
    (
        "compiler/schedule/lanes.py",
        "vector if direction == 1 else",
        "vector if direction else",
        PROGRAMS,
    ),
    ("compiler/schedule/indexing.py", "select(i < 0, wide", "select(i < -1, wide", PROGRAMS),
    ("compiler/schedule/indexing.py", "i if taken.step > 0 else length - 1 - i", "i", PROGRAMS),
    ("compiler/schedule/reductions.py", "start.first.value == 0", "op is not Op.MUL", PROGRAMS),
    (
        "compiler/schedule/recurrences.py",
        "reused(), self._recurrence.step",
        "reused(), self._recurrence.step + 1",
        PROGRAMS,
    ),
    ("compiler/library/blocked.py", "range(whole, m)", "range(whole, m - 1)", PROGRAMS),
    (
        "compiler/frontend/small_matrices.py",
        "for earlier in columns:",
        "for earlier in columns[:3]:",
        PROGRAMS,
    ),
    (
        "rewrites/likelihoods/collapsing.py",
        "groups.counts, message",
        "groups.counts[::-1], message",
        MODELS,
    ),
    ("rewrites/likelihoods/tables.py", "groups.first[row_numbers]", "row_numbers", MODELS),
    (
        "rewrites/cumulative/rules.py",
        "RunningSum(op.axis, not op.reverse)",
        "RunningSum(op.axis, op.reverse)",
        GRAPHS + "cumulative",
    ),
    (
        "rewrites/loops/totals.py",
        "pt.dot(left.T, right)",
        "pt.dot(left.T, right[::-1])",
        GRAPHS + "loops",
    ),
]


def first_report(file, right, wrong, fuzzer):
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(SOURCE, Path(folder, SOURCE.name)) / file
        path.write_text(path.read_text().replace(right, wrong))
        flags = f"{os.getenv('PYTENSOR_FLAGS', '')},base_compiledir={folder}/cache"
        environment = os.environ | {"PYTHONPATH": folder, "PYTENSOR_FLAGS": flags}
        command = [sys.executable, "-m", *fuzzer.split(), "--fail-fast"]
        run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    return next((x for x in run.stdout.splitlines() if x.startswith("fault in ")), None)


def main():
    caught = 0
    for fault in FAULTS:
        caught += bool(report := first_report(*fault))
        print(f"{fault[0]}, `{fault[2]}`: {(report or 'missed').strip():.120}", flush=True)
    print(f"{caught} of {len(FAULTS)} faults caught")
    return caught < len(FAULTS)


if __name__ == "__main__":
    sys.exit(main())

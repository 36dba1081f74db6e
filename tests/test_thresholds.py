import re
from pathlib import Path

import pytensor_fastpath as fastpath


def test_every_threshold_has_a_crossover_benchmark():
    measured = (Path(__file__).parent.parent / "benchmarks/crossover.py").read_text()
    root = Path(fastpath.__file__).parent
    thresholds = {
        ".".join([*path.parent.relative_to(root).parts, name]).removeprefix("rewrites.")
        for path in root.rglob("costs.py")
        for names in re.findall(r"^([A-Z_, ]+) = \d", path.read_text(), re.MULTILINE)
        for name in names.split(", ")
    }
    assert thresholds == set(re.findall(r'^    "([\w.]+\.[A-Z_]+)":', measured, re.MULTILINE))

"""The long mode: `python -m tests.fuzz --graphs 10000`."""

import argparse
import sys

import pytensor

from pytensor_fastpath.activation import RULES
from tests.fuzz.compare import counting_rules, fuzz
from tests.fuzz.graphs import FAMILIES
from tests.helpers import MODES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--graphs", type=int, default=10_000)
parser.add_argument("--backend", choices=MODES, default="python")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
parser.add_argument("--cxxflags", default="", help="as a user might set them: --cxxflags=-Ofast")
arguments = parser.parse_args()
pytensor.config.gcc__cxxflags += f" {arguments.cxxflags}"
pytensor.config.on_opt_error = "raise"
faults = []


def report(case, reason):
    faults.append(case)
    print(f"{case}: {' '.join(reason.split())}", flush=True)


with counting_rules() as counts:
    ran = fuzz(arguments.graphs, arguments.backend, arguments.seed, arguments.families, report)
for rule in RULES:
    print(f"{rule.family}.{rule.name}: {counts[rule.name]}")
print(f"{ran} graphs, {len(faults)} faults")
sys.exit(bool(faults))

"""Random graphs of the families' patterns: `python -m tests.fuzz --graphs 10000`."""

import sys
from functools import partial

import pytensor

from tests.fuzz import campaign, compare
from tests.fuzz.graphs import FAMILIES
from tests.helpers import MODES

parser = campaign.parser_for(__doc__)
parser.add_argument("--graphs", type=int, default=10_000)
parser.add_argument("--backend", choices=MODES, default="python")
parser.add_argument("--seed", type=int, default=1000, help="of the first graph")
parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
parser.add_argument("--cxxflags", default="", help="as a user might set them: --cxxflags=-Ofast")
arguments = parser.parse_args()
pytensor.config.gcc__cxxflags += f" {arguments.cxxflags}"
fault = partial(compare.fault, backend=arguments.backend, families=arguments.families)
sys.exit(campaign.run(fault, range(arguments.seed, arguments.seed + arguments.graphs), arguments))

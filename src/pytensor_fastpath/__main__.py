"""The command line: `python -m pytensor_fastpath COMMAND`."""

import argparse
import sys
from importlib.util import find_spec


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m pytensor_fastpath")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="sample a simulated model with the plugin off and on")
    demo.add_argument("--draws", type=int, default=1000, help="draws a chain, after as many tuning")
    arguments = parser.parse_args()
    if arguments.draws < 50:
        parser.error("--draws must be at least 50")
    if find_spec("pymc") is None:
        parser.exit(
            1, 'The demo needs PyMC: install the "pymc" extra, or run "pip install pymc".\n'
        )
    from pytensor_fastpath.tools.demo import run

    return run(arguments.draws)


if __name__ == "__main__":
    sys.exit(main())

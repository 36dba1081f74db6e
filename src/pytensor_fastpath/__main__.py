"""The command line: `python -m pytensor_fastpath COMMAND`."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from pytensor_fastpath.tools import startup


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pytensor_fastpath")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="analyse a simulated model with the plugin off and on")
    demo.add_argument("--draws", type=int, default=250, help="draws a chain, after as many tuning")
    run = commands.add_parser("run", help="run a Python script with the plugin on")
    run.add_argument("-m", action="store_true", help="the script is the name of a module")
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER, default=[])
    autoload = commands.add_parser(
        "autoload", help="import the plugin along with PyTensor, everywhere in this environment"
    )
    autoload.add_argument(
        "state", nargs="?", choices=["on", "off"], help="without it, show the state"
    )
    return parser


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.command == "run":
        script = arguments.script
        if not arguments.m and (not Path(script).is_file() or script.endswith(".ipynb")):
            parser.error(f"run takes the path of a Python script, and {script} is none")
        rest = sys.argv[sys.argv.index(script, 2) :]  # argparse would drop a `--`
        return startup.run_python(["-m", *rest] if arguments.m else rest)
    if arguments.command == "autoload":
        try:
            if arguments.state:
                startup.set_autoload(arguments.state == "on")
        except OSError as error:
            parser.exit(1, f"Cannot change {error.filename}: {error.strerror}\n")
        file = startup.autoload_file()
        print(f"autoload is on by {file}" if file.exists() else f"autoload is off in {sys.prefix}")
        return 0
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

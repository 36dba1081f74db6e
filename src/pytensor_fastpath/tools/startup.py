"""Switches the plugin on in a script or in a whole environment, without editing any model."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

_HOOK = Path(__file__).with_name("hook") / "sitecustomize.py"


def run_python(arguments: list[str]) -> int:
    """Runs a fresh interpreter, since this one has imported PyTensor and fixed its flags.

    The hook is on PYTHONPATH, so that it reaches the processes that the script starts too.
    """
    paths = filter(None, (str(_HOOK.parent), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    flags = ["-O"] * sys.flags.optimize + [f"-W{option}" for option in sys.warnoptions]
    command = [sys.executable, *flags, *arguments]
    if os.name == "posix":
        os.execve(sys.executable, command, environment)
    return subprocess.call(command, env=environment)


def autoload_file() -> Path:
    return Path(sysconfig.get_path("purelib"), "pytensor_fastpath_autoload.pth")


def set_autoload(on: bool) -> None:
    if on:
        autoload_file().write_text(f"import sys; exec({_HOOK.read_text()!r}, {{'__name__': ''}})\n")
    else:
        autoload_file().unlink(missing_ok=True)

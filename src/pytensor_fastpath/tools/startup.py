"""Switches the plugin on in a script or in a whole environment, without editing any model."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

# It waits for PyTensor, so other programs start no slower, and a script can still set
# PYTENSOR_FLAGS first. It does nothing once the plugin is uninstalled.
_HOOK = (
    "import importlib.util; importlib.util.find_spec('wrapt') and "
    "__import__('wrapt').register_post_import_hook(lambda _: "
    "__import__('importlib.util').util.find_spec('pytensor_fastpath') and "
    "__import__('pytensor_fastpath'), 'pytensor')"
)
_RUN = (
    "import os, runpy, sys; del sys.argv[0]; "
    "sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0])); "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def run_script(script: str, arguments: list[str]) -> int:
    """In a fresh interpreter, since this one has imported PyTensor and fixed its flags."""
    command = [sys.executable, "-c", f"{_HOOK}\n{_RUN}", script, *arguments]
    if os.name == "posix":
        os.execv(sys.executable, command)
    return subprocess.call(command)


def autoload_file() -> Path:
    return Path(sysconfig.get_path("purelib"), "pytensor_fastpath_autoload.pth")


def set_autoload(on: bool) -> None:
    if on:
        autoload_file().write_text(_HOOK + "\n")
    else:
        autoload_file().unlink(missing_ok=True)

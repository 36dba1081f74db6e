"""Run a module with all of PyTensor's C code under GCC's AddressSanitizer.

python tests/sanitize.py pytest -n0 --capture=sys -k "not numba and not jax and not python"
python tests/sanitize.py tests.fuzz --backend c --graphs 500
"""

import os
import runpy
import subprocess
import sys


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


if len(sys.argv) < 2:
    sys.exit(__doc__)
if "libasan" not in os.environ.get("LD_PRELOAD", ""):
    # Without the C++ library, the sanitizer stops at the first exception.
    os.environ["LD_PRELOAD"] = f"{library('libasan.so')} {library('libstdc++.so')}"
    os.environ["ASAN_OPTIONS"] = "detect_leaks=0"  # Python frees little as it exits
    os.execv(sys.executable, [sys.executable, *sys.argv])
del os.environ["LD_PRELOAD"]  # which would slow the compiler down

import pytensor  # noqa: E402

pytensor.config.gcc__cxxflags = f"-fsanitize=address -O1 -g1 {pytensor.config.gcc__cxxflags}"
sys.path[0] = os.getcwd()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__")

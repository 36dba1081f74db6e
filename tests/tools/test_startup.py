import os
import subprocess
import sys
from unittest.mock import patch

import pytest

from pytensor_fastpath.__main__ import main
from pytensor_fastpath.tools import startup
from tests.helpers import run_python


def command(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "pytensor_fastpath", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )


def test_run_gives_a_script_its_arguments_flags_neighbours_and_exit_code(tmp_path):
    (tmp_path / "neighbour.py").write_text("FLAGS = 'floatX=float32'")
    (tmp_path / "model.py").write_text(
        "import os, sys, neighbour\n"
        "os.environ['PYTENSOR_FLAGS'] = neighbour.FLAGS\n"
        "import pytensor\n"
        "print(__name__, sys.argv[1:], pytensor.config.floatX)\n"
        "sys.exit(3 * sys.modules['pytensor_fastpath'].is_enabled())\n"
    )
    result = command("run", tmp_path / "model.py", "--", "--draws", "5")
    assert (result.returncode, result.stdout) == (3, "__main__ ['--', '--draws', '5'] float32\n")


def test_run_reaches_spawned_processes_and_keeps_another_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'kept'")
    (tmp_path / "chains.py").write_text(
        "import multiprocessing, sys, pytensor\n"
        "def state():\n"
        "    return 'pytensor_fastpath' in sys.modules, sys.modules['sitecustomize'].MARK\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(*state(), *pool.apply(state))\n"
    )
    result = command("run", "-m", "chains", PYTHONPATH=str(tmp_path))
    assert result.stdout == "True kept True kept\n", result.stderr


def test_run_says_what_it_takes(tmp_path):
    with (
        patch.object(sys, "argv", ["", "run", str(tmp_path)]),
        pytest.raises(SystemExit, match="2"),
    ):
        main()


@pytest.mark.parametrize("package", ["pytensor.tensor", "pymc", "pytensor_fastpath"])
def test_autoload_waits_for_pytensor_and_can_be_undone(package, tmp_path, capsys):
    def autoload(*state):
        with (
            patch.object(startup, "autoload_file", lambda: tmp_path / "hook.pth"),
            patch.object(sys, "argv", ["", "autoload", *state]),
        ):
            assert main() == 0
        return capsys.readouterr().out.split()[2]

    assert (autoload(), autoload("on"), autoload()) == ("off", "on", "on")
    printed = run_python(f"""
        import site, sys
        site.addsitedir({str(tmp_path)!r})
        print("pytensor" in sys.modules)
        import {package}
        import pytensor.tensor as pt
        product = pt.eye(9)[pt.lvector()] @ pt.vector()
        print(sys.modules["pytensor_fastpath"].explain(product).fired[0].rule)
    """)
    assert printed.split() == ["False", "one_hot_product"]
    assert (autoload("off"), autoload("off"), list(tmp_path.iterdir())) == ("off", "off", [])


def test_the_notebook_extension(tmp_path):
    printed = run_python(
        """
        import sys
        from IPython import InteractiveShell
        shell = InteractiveShell()
        for magic in ("load_ext", "unload_ext", "load_ext", "reload_ext"):
            shell.run_line_magic(magic, "pytensor_fastpath")
            print(sys.modules["pytensor_fastpath"].is_enabled())
        """,
        IPYTHONDIR=str(tmp_path),
    )
    assert printed.split() == ["True", "False", "True", "True"]

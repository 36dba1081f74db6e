"""Imports the plugin once PyTensor is imported, so that a script can still set its flags first.

It runs as an interpreter starts: from PYTHONPATH under `run`, and copied into a `.pth` file by
`autoload`. Where the plugin is not installed, it does nothing.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec


def _import_plugin(_: object) -> None:
    if find_spec("pytensor_fastpath"):
        import_module("pytensor_fastpath")


def _run_hidden_sitecustomize() -> None:
    sys.path.remove(os.path.dirname(__file__))
    if (spec := PathFinder.find_spec(__name__)) and spec.loader:
        sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if find_spec("wrapt"):
    import_module("wrapt").register_post_import_hook(_import_plugin, "pytensor")
if __name__ == "sitecustomize":
    _run_hidden_sitecustomize()

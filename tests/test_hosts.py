"""What happens beside a host, or in a process, that is not as the plugin expects."""

import sys
import textwrap
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest
from packaging.requirements import Requirement

from pytensor_fastpath import support
from pytensor_fastpath.compiler.codegen import abi, loading
from pytensor_fastpath.integrations.hooks import HOOKS
from tests.helpers import run_python

IMPORT = """
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import pytensor_fastpath as fastpath
    {imports}
said = [str(x.message) for x in caught if "fastpath" in str(x.message)]
"""
PUBLIC_FUNCTIONS = """
import numpy as np, pytensor, pytensor.tensor as pt
x = pt.dvector(shape=(3,))
outputs = [
    fastpath.gather(x, [1]),
    fastpath.scatter_add(x, [0, 1, 0], 2),
    fastpath.reverse_cumsum(x),
    fastpath.sqdist(x[:2, None])[0],
    fastpath.equal_pairs(x, x[::-1], size=3)[1],
    fastpath.map_sum(pt.sqr, x),
]
warnings.filterwarnings("error", "Numba will use object mode")
for mode in {modes}:
    got = np.hstack(pytensor.function([x], outputs, mode=mode)(np.array([1.0, 2, 4])))
    assert got.tolist() == [2, 5, 2, 7, 6, 4, 0, 1, 2, 1, 0, 21], (mode, got)
"""


def after(change, then, imports="pass"):
    parts = textwrap.dedent(change), IMPORT.format(imports=imports), textwrap.dedent(then)
    return run_python("\n".join(parts))


def test_the_metadata_admits_just_the_tested_versions():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["pymc"]
    admitted = {x.name: x.specifier for x in map(Requirement, lines)}
    for name, tested in support.TESTED.items():
        (first, least), (last, most) = tested[0], tested[-1]
        known = {(first, least - 1), (last + 1, 0), *((last, n) for n in range(most + 3))}
        for version in known | set(tested):
            is_admitted = "{}.{}.99".format(*version) in admitted[name.lower()]
            assert is_admitted == (version in tested), (name, version)


def test_every_hook_fits_its_host():
    imports = "; ".join(f"import {hook.module}" for hook in HOOKS)
    assert after("", "print(said, fastpath.support.unhooked)", imports) == "[] set()"


@pytest.mark.parametrize(
    "change, loss",
    [
        ("del nutpie.compile_pymc._prepare_dims_and_coords", "nutpie waits for Numba"),
        ("pm.KroneckerNormal.logp = lambda value, mu: 0", "gradient, which can be wrong"),
        ("pm.smc.kernels._logp_forw = lambda model: 0", "SMC may raise IndexError"),
    ],
)
@pytest.mark.slow("SMC may raise IndexError")
def test_a_hook_whose_target_has_changed_stays_off_alone(change, loss):
    printed = after(
        f"import nutpie, pymc as pm; before = pm.sample; {change}",
        "print(len(said), len(fastpath.support.unhooked), pm.sample is before, said[0])",
    )
    assert printed.startswith("1 1 False") and loss in printed


def test_jax_forms_that_fail_to_load_leave_jax_to_stock():
    printed = after(
        "import sys; sys.modules['pytensor_fastpath.ops.labels.jax_forms'] = type(sys)('broken')",
        PUBLIC_FUNCTIONS.format(modes=["JAX"])
        + "print(said[0], len(fastpath.explain(outputs, 'JAX')))",
        "import pytensor.link.jax.dispatch",
    )
    assert printed.endswith("no rule fires on JAX. 0")


@pytest.mark.slow
def test_the_public_functions_work_on_an_untested_pytensor():
    printed = after(
        "import pytensor; pytensor.__version__ = pytensor.__version__[0] + '.99.0'",
        PUBLIC_FUNCTIONS.format(modes=["JAX", "NUMBA", "FAST_COMPILE"]) + "print(len(said))",
    )
    assert printed == "1"


@pytest.mark.parametrize(
    "change, need",
    [
        ("import sys; sys.byteorder = 'big'", "little-endian"),
        ("import llvmlite.binding as llvm; llvm.check_jit_execution = None", "the right to run"),
    ],
)
def test_a_process_that_cannot_run_kernels_stays_off(change, need):
    then = PUBLIC_FUNCTIONS.format(modes=["FAST_COMPILE"])
    then += textwrap.dedent("""
        try:
            fastpath.enable()
        except RuntimeError:
            print(fastpath.is_enabled(), len(said), said[0])
    """)
    forced = "import os, pytensor.tensor, scipy.linalg; os.environ['PYTENSOR_FASTPATH'] = '1'"
    printed = after(f"{forced}; {change}", then)
    assert printed.startswith("False 1") and need in printed


@pytest.mark.parametrize(
    "name, wrong, need",
    [
        ("LENGTHS", abi.STRIDES, "layout of arrays"),
        ("ARRAY_TYPE", 3, "layout of arrays"),
        ("LowLevelCallable", None, "32-bit integers"),
    ],
)
def test_the_self_test_sees_a_wrong_assumption(name, wrong, need):
    assert abi.obstacle.__wrapped__() is None
    with patch.object(abi, name, wrong):
        assert need in abi.obstacle.__wrapped__()


def test_the_cache_is_keyed_by_pythons_abi():
    usual = loading.environment()
    with patch.object(abi, "NAME", ".cpython-313t"):
        assert loading.environment.__wrapped__() != usual


@pytest.mark.skipif(sys.platform != "linux", reason="it calls prctl")
def test_a_process_that_later_gives_up_executable_memory_still_gets_its_answer():
    printed = after(
        "import ctypes, pytensor, pytensor.tensor as pt",
        """
        x = pt.dvector()
        fn = pytensor.function([x], pt.exp(2 * x).sum())
        ctypes.CDLL(None).prctl(65, 1, 0, 0, 0)  # PR_SET_MDWE, which older kernels ignore
        print(fn([0, 0]))
        """,
    )
    assert printed == "2.0"

"""Runs real kernels, for a check under an emulator or in another system's object format.

python -m tests.compiler.elsewhere [arm64-apple-darwin | x86_64-apple-darwin]
"""

import ctypes
import ctypes.util
import re
import sys

import llvmlite.binding as llvm
import numpy as np
import pytensor
import pytensor.tensor as pt
from scipy import special

from pytensor_fastpath.compiler.codegen import loading, targets
from tests.fusion.common import fused, kernels


def use_mach_o(triple):
    """Linux's loader lacks the names that Mach-O code asks for, which start with an underscore."""
    target, process = targets.host()._replace(triple=triple), ctypes.CDLL(None)
    loading.host, load = lambda: target, loading._load

    def with_underscores(code, exported):
        assert code.startswith(b"\xcf\xfa\xed\xfe")
        for name in set(re.findall(r"\0_([\w.]+)(?=\0)", code.decode("latin-1"))):
            routine = getattr(process, name.removeprefix("__"), None)
            own = ctypes.cast(routine, ctypes.c_void_p).value if routine else None
            if address := llvm.address_of_symbol(name) or own:
                llvm.add_symbol(f"_{name}", address)
        return load(code, exported)

    loading._load = with_underscores


def agrees(formula, expected, *values):
    inputs = [pt.tensor(dtype=x.dtype.name, shape=x.shape) for x in values]
    fn = fused(inputs, [formula(*inputs)])
    assert kernels(fn)
    np.testing.assert_allclose(fn(*values)[0], expected, rtol=1e-10)


def main():
    if sys.argv[1:]:
        use_mach_o(sys.argv[1])
    rng = np.random.default_rng(0)
    x, table = rng.random(1001), np.asfortranarray(rng.normal(size=(300, 40)))
    effects, labels = rng.normal(size=50), rng.integers(50, size=10**6)
    agrees(lambda x: pt.gammaln(x) * pt.tanh(x), special.gammaln(x) * np.tanh(x), x)
    agrees(lambda x: pt.arctan(x) + pt.erfinv(x), np.arctan(x) + special.erfinv(x), x)
    agrees(lambda t: pt.special.softmax(t, axis=0), special.softmax(table, 0), table)
    agrees(lambda a, i: pt.exp(a[i]).sum(), np.exp(effects[labels]).sum(), effects, labels)
    padded = np.array([3, 99, 5])
    agrees(lambda a, i: pt.where(i < 50, a[i], 0), [effects[3], 0, effects[5]], effects, padded)
    np.testing.assert_raises(IndexError, agrees, lambda a, i: a[i] * 2, None, effects, padded)

    def running_sum(x):
        return pytensor.scan(pt.add, [x], [pt.zeros((), "float64")], return_updates=False)

    agrees(running_sum, x.cumsum(), x)
    print(f"Kernels agree on {loading.host().triple}")


if __name__ == "__main__":
    main()

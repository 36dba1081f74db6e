"""The BLAS and LAPACK routines that kernels may call, from the library that SciPy links.

They take Fortran's arguments, on matrices that are stored by columns. An array stands for the
address of its first entry, and the first one decides the precision. LAPACK's `info` is returned.
"""

from collections.abc import Callable
from typing import Any

from pytensor_fastpath.compiler.ir.expressions import address, cast, load
from pytensor_fastpath.compiler.ir.statements import Error
from pytensor_fastpath.compiler.subset.language import primitive
from pytensor_fastpath.compiler.subset.operands import converted

LARGEST_INTEGER = 2**31 - 1
_TOO_LARGE = Error(OverflowError, "a matrix has 2**31 rows or columns, more than BLAS can take")

# Fortran's one-letter options.
LEFT = LOWER = ord("L")
PLAIN = NON_UNIT = ord("N")
UPPER = UNIT = ord("U")
RIGHT, TRANSPOSED, VECTORS = map(ord, "RTV")


def _routine(library: str, name: str, letters: str) -> Callable[..., Any]:
    """`letters` gives each argument's type: c(haracter), i(nteger), f(loat) or a(rray)."""

    def call(tracer: Any, *arguments: Any) -> Any:
        code, dtype = tracer.code, arguments[letters.index("a")].dtype.name
        for x in (x for x, letter in zip(arguments, letters, strict=True) if letter == "i"):
            code.require(converted(x, "int64") <= LARGEST_INTEGER, _TOO_LARGE)
        dtypes = {"c": "uint8", "i": "int32", "f": dtype}
        addresses = [
            x.address
            if letter == "a"
            else address(code.words([converted(x, dtypes[letter])], dtypes[letter]))
            for x, letter in zip(arguments, letters, strict=True)
        ]
        info = code.words([0], "int32")
        addresses += [address(info)] if library == "lapack" else []
        symbol = f"scipy.{library}.{'s' if dtype == 'float32' else 'd'}{name}"
        code.call(symbol, *addresses, returns=None)
        return cast(load(info), "int64")

    return primitive(call)


gemm = _routine("blas", "gemm", "cciiifaiaifai")
gemv = _routine("blas", "gemv", "ciifaiaifai")
trmm = _routine("blas", "trmm", "cccciifaiai")
trsm = _routine("blas", "trsm", "cccciifaiai")
trsv = _routine("blas", "trsv", "ccciaiai")
getrf = _routine("lapack", "getrf", "iiaia")
getri = _routine("lapack", "getri", "iaiaai")
potrf = _routine("lapack", "potrf", "ciai")
syev = _routine("lapack", "syev", "cciaiaai")
sysv = _routine("lapack", "sysv", "ciiaiaaiai")

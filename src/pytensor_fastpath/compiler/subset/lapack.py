"""The BLAS and LAPACK routines that kernels may call, from the library that SciPy links.

They take Fortran's arguments, on matrices that are stored by columns. An array stands for the
address of its first entry, and the first one decides the precision. LAPACK's `info` is returned.
A caller leaves out the workspace that a routine can size itself.
"""

from collections.abc import Callable
from typing import Any

from pytensor_fastpath.compiler.ir.expressions import Expr, address, cast, load
from pytensor_fastpath.compiler.ir.statements import Error
from pytensor_fastpath.compiler.subset.language import primitive
from pytensor_fastpath.compiler.subset.operands import converted

LARGEST_INTEGER = 2**31 - 1
_TOO_LARGE = Error(OverflowError, "a matrix has 2**31 rows or columns, more than BLAS can take")

# Fortran's one-letter options.
LEFT = LOWER = ord("L")
PLAIN = NON_UNIT = NONE = ord("N")
UPPER = UNIT = ord("U")
ALL, RIGHT, SOME, TRANSPOSED, VECTORS = map(ord, "ARSTV")


def _workspace(code: Any, query: Callable[[list[Expr]], Any], dtypes: list[str]) -> list[Expr]:
    """The address and the length of each work array, as long as a query with length -1 asks."""
    answers, minus_one = [code.words([1], dtype) for dtype in dtypes], code.words([-1], "int32")
    query([address(x) for answer in answers for x in (answer, minus_one)])
    arguments = []
    for answer in answers:
        # A length that is reported in float32 may have been rounded down.
        length = cast(cast(load(answer), "float64") * (1 + 2**-22), "int64")
        code.require((length > 0) & (length <= LARGEST_INTEGER), _TOO_LARGE)
        work = code.allocate("work", answer.dtype, length := code.variable("length", length))
        arguments += [address(work), address(code.words([cast(length, "int32")], "int32"))]
    return arguments


def _routine(library: str, name: str, letters: str) -> Callable[..., Any]:
    """`letters` gives each argument's type: c(haracter), i(nteger), f(loat) or a(rray).

    W is the place of a workspace of floats and its length, and WI adds one of integers.
    """
    before, has_work, after = letters.replace("I", "").partition("W")
    has_integers, letters = "I" in letters, before + after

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

        def run(work: list[Expr]) -> None:
            place = len(before)
            code.call(symbol, *addresses[:place], *work, *addresses[place:], returns=None)

        run(_workspace(code, run, [dtype, "int32"][: 1 + has_integers]) if has_work else [])
        return cast(load(info), "int64")

    return primitive(call)


gemm = _routine("blas", "gemm", "cciiifaiaifai")
gemv = _routine("blas", "gemv", "ciifaiaifai")
trmm = _routine("blas", "trmm", "cccciifaiai")
trsm = _routine("blas", "trsm", "cccciifaiai")
trsv = _routine("blas", "trsv", "ccciaiai")
gbsv = _routine("lapack", "gbsv", "iiiiaiaai")
gees = _routine("lapack", "gees", "cciiaiiaaaiWi")
gelsd = _routine("lapack", "gelsd", "iiiaiaiafaWa")
geqp3 = _routine("lapack", "geqp3", "iiaiaaW")
geqrf = _routine("lapack", "geqrf", "iiaiaW")
gesdd = _routine("lapack", "gesdd", "ciiaiaaiaiWa")
gesv = _routine("lapack", "gesv", "iiaiaai")
getrf = _routine("lapack", "getrf", "iiaia")
getri = _routine("lapack", "getri", "iaiaai")
gtsv = _routine("lapack", "gtsv", "iiaaaai")
gttrf = _routine("lapack", "gttrf", "iaaaaa")
gttrs = _routine("lapack", "gttrs", "ciiaaaaaai")
orgqr = _routine("lapack", "orgqr", "iiiaiaW")
potrf = _routine("lapack", "potrf", "ciai")
syev = _routine("lapack", "syev", "cciaiaai")
syevd = _routine("lapack", "syevd", "cciaiaWI")
syevr = _routine("lapack", "syevr", "ccciaiffiifiaaiaWI")
sygvd = _routine("lapack", "sygvd", "icciaiaiaWI")
sysv = _routine("lapack", "sysv", "ciiaiaaiai")
trsyl = _routine("lapack", "trsyl", "cciiiaiaiaia")

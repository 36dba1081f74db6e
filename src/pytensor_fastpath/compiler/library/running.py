"""Running sums and products along the rows of a matrix."""

from pytensor_fastpath.compiler.subset.language import Array, KernelParams, result


class RunningParams(KernelParams):
    is_sum: bool


def accumulate_rows(x: Array) -> None:
    out = result(0, x.shape)
    for m in range(x.shape[0]):
        out[m, 0] = x[m, 0]
        total = x[m, 0]
        for i in range(1, x.shape[1]):
            total = total + x[m, i] if RunningParams.is_sum else total * x[m, i]
            out[m, i] = total

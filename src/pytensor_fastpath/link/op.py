"""The base of every Op that runs a kernel of the loop compiler, and its form for C."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

from pytensor.graph.basic import Apply
from pytensor.link.c.op import COp
from pytensor.link.c.type import Generic

from pytensor_fastpath.compat import CompatibleOp
from pytensor_fastpath.compiler.codegen.native import NativeKernel, compiled
from pytensor_fastpath.compiler.ir.statements import Kernel
from pytensor_fastpath.compiler.schedule.machine import Machine

# All that differs between kernels is in their `NativeKernel`, so few C modules serve them all.
_LAUNCH = """
static int fastpath_launch(
    PyObject* kernel, npy_int64* words, PyArrayObject** inputs, int count,
    PyArrayObject*** outputs, const int* dtypes
) {
    npy_int64* word = words;
    for (int n = 0; n < count; n++) {
        *word++ = (npy_int64) PyArray_DATA(inputs[n]);
        for (int k = 0; k < PyArray_NDIM(inputs[n]); k++) *word++ = PyArray_DIM(inputs[n], k);
        for (int k = 0; k < PyArray_NDIM(inputs[n]); k++) *word++ = PyArray_STRIDE(inputs[n], k);
    }
    PyObject* results = PyTuple_GET_ITEM(kernel, 3);
    for (Py_ssize_t n = 0; n < PyTuple_GET_SIZE(results); n++) {
        PyObject* lengths = PyTuple_GET_ITEM(PyTuple_GET_ITEM(results, n), 1);
        npy_intp shape[NPY_MAXDIMS];
        for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(lengths); k++) {
            PyObject* length = PyTuple_GET_ITEM(lengths, k);
            shape[k] = PyLong_Check(length) ? PyLong_AsSsize_t(length) : PyArray_DIM(
                inputs[PyLong_AsLong(PyTuple_GET_ITEM(length, 0))],
                PyLong_AsLong(PyTuple_GET_ITEM(length, 1)));
        }
        Py_XDECREF(*outputs[n]);
        *outputs[n] = (PyArrayObject*)
            PyArray_EMPTY(PyTuple_GET_SIZE(lengths), shape, dtypes[n], 0);
        if (!*outputs[n]) return -1;
        *word++ = (npy_int64) PyArray_DATA(*outputs[n]);
    }
    *word = 1;  // results may be in Fortran order
    int status = ((int (*)(npy_int64*)) PyLong_AsVoidPtr(PyTuple_GET_ITEM(kernel, 1)))(words);
    if (status > 0) {
        PyObject* error = PyTuple_GET_ITEM(PyTuple_GET_ITEM(kernel, 2), status - 1);
        PyErr_SetObject(PyTuple_GET_ITEM(error, 0), PyTuple_GET_ITEM(error, 1));
    }
    for (int n = 0; !status && *word >> n; n++) {
        if (!(*word >> n & 1)) continue;
        PyArrayObject* result = *outputs[n];
        npy_intp stride = PyArray_ITEMSIZE(result);
        for (int k = 0; k < PyArray_NDIM(result); stride *= PyArray_DIM(result, k++))
            PyArray_STRIDES(result)[k] = stride;
        PyArray_UpdateFlags(result, NPY_ARRAY_UPDATE_ALL);
    }
    return status;
}
"""
_CALL = """
{{
    PyArrayObject* inputs[] = {{{inputs}}};
    PyArrayObject** outputs[] = {{{outputs}}};
    const int ranks[] = {{{ranks}}}, dtypes[] = {{{dtypes}}};
    npy_int64 words[{words}];
    for (int n = 0; n < {count}; n++) {{
        if (PyArray_NDIM(inputs[n]) == ranks[n]) continue;
        PyErr_SetString(PyExc_TypeError, "an input has another number of axes than its type");
        {fail}
    }}
    if (fastpath_launch({kernel}, words, inputs, {count}, outputs, dtypes)) {{ {fail} }}
}}
"""


class LoopOp(CompatibleOp, COp):
    """Subclasses give `cache_key` and `kernel`."""

    params_type = Generic()
    remarks: tuple[Any, ...] = ()  # of the rules that put this very Op in a graph, for `explain`

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "remarks"}

    def cache_key(self, node: Apply) -> str:
        """All that `kernel` depends on."""
        raise NotImplementedError

    def kernel(self, node: Apply, machine: Machine) -> Kernel:
        """Its arguments are the node's inputs, and its results the outputs."""
        raise NotImplementedError

    def get_params(self, node: Apply) -> NativeKernel:
        return compiled(self.cache_key(node), lambda machine: self.kernel(node, machine))

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        typed = (x.type.filter(value) for x, value in zip(node.inputs, inputs, strict=True))
        for output, result in zip(outputs, self.get_params(node)(*typed), strict=True):
            output[0] = result

    def make_c_thunk(
        self, node: Apply, storage_map: Any, compute_map: Any, no_recycling: Any
    ) -> Any:
        # C's cache holds a pickle of each Op that it has seen, and every process reads them all.
        if isinstance(self, _Launch):
            return super().make_c_thunk(node, storage_map, compute_map, no_recycling)
        outputs = [x.type() for x in node.outputs]
        op = _Launch(self.get_params(node), tuple(x.dtype for x in outputs))
        launch = Apply(op, node.inputs, outputs)
        twins = dict(zip((*node.inputs, *outputs), (*node.inputs, *node.outputs), strict=True))
        maps = (
            known and {x: known[twins[x]] for x in twins} for known in (storage_map, compute_map)
        )
        return launch.op.make_c_thunk(launch, *maps, [])

    def c_support_code(self, **kwargs: Any) -> list[str]:
        return [_LAUNCH]

    def c_code(
        self, node: Apply, name: str, inputs: Sequence[str], outputs: Sequence[str], sub: Any
    ) -> str:
        return _CALL.format(
            inputs=", ".join([*inputs, "NULL"]),
            outputs=", ".join(f"&{output}" for output in outputs),
            ranks=", ".join([*(str(x.ndim) for x in node.inputs), "0"]),
            dtypes=", ".join(x.type.dtype_specs()[2] for x in node.outputs),
            words=sum(1 + 2 * x.ndim for x in node.inputs) + len(outputs) + 1,
            count=len(inputs),
            kernel=sub["params"],
            fail=sub["fail"],
        )

    def c_code_cache_version(self) -> tuple[int]:
        return (crc32((_LAUNCH + _CALL).encode()),)


class _Launch(LoopOp):
    """Any kernel with these dtypes of results, as far as C's cache can tell.

    The cache's key has a node's Op and the types of its inputs, but not those of its outputs.
    """

    __props__ = ("dtypes",)

    def __init__(self, native: NativeKernel, dtypes: tuple[str, ...]) -> None:
        self.native, self.dtypes = native, dtypes

    def __getstate__(self) -> dict[str, Any]:
        return {"dtypes": self.dtypes}

    def get_params(self, node: Apply) -> NativeKernel:
        return self.native

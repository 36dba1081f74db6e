"""The Numba form of every `NativeOp`: one intrinsic, which leaves Numba nothing to infer."""

import ctypes
from collections.abc import Callable
from hashlib import sha256
from typing import Any
from weakref import WeakValueDictionary

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from pytensor.graph.basic import Apply
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.link.numba.dispatch.compile_ops import numba_deepcopy

from pytensor_fastpath.compiler.codegen import loading
from pytensor_fastpath.compiler.ir.kernels import Signature
from pytensor_fastpath.compiler.runtime.programs import NativeProgram
from pytensor_fastpath.link.graph_op import GraphOp
from pytensor_fastpath.link.op import NativeOp

_WORD, _OWNER = ir.IntType(64), numba.types.MemInfoPointer(numba.types.voidptr)

# Numba's cached code finds a program through a symbol: a word that holds the program's address.
# The word is never freed, as an equal program may later take the first one's place.
_programs: WeakValueDictionary[str, NativeProgram] = WeakValueDictionary()
_addresses: dict[str, ctypes.c_int64] = {}


def _call(builder: Any, name: str, *words: Any) -> Any:
    prototype = ir.FunctionType(_WORD, [_WORD] * len(words))
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), words)


def _in_memory(builder: Any, words: list[Any]) -> Any:
    memory = cgutils.alloca_once(builder, _WORD, size=max(len(words), 1))
    for n, word in enumerate(words):
        builder.store(word, builder.gep(memory, [_WORD(n)]))
    return builder.ptrtoint(memory, _WORD)


def _word(builder: Any, address: Any, number: Any) -> Any:
    return builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [number])


@intrinsic
def check_signals(typing_context: Any) -> Any:
    """Raises `KeyboardInterrupt` after Ctrl-C."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        status = _call(builder, "fastpath_check_signals")
        with builder.if_then(cgutils.is_not_null(builder, status), likely=False):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return numba.none(), generate


def _argument_words(context: Any, builder: Any, typ: Any, value: Any, dtype: str) -> list[Any]:
    """An argument's address, lengths and strides. Stock passes a bare number for some scalars."""
    if isinstance(typ, numba.types.NumPyRandomGeneratorType):
        bits = cgutils.create_struct_proxy(typ)(context, builder, value).bit_generator
        state = cgutils.create_struct_proxy(numba.types.npy_bitgen)(context, builder, bits)
        draws = [getattr(state, f"fnptr_next_{name}") for name in ("uint64", "uint32", "double")]
        # NumPy's `bitgen_t`, whose last function is for raw bits.
        return [_in_memory(builder, [_in_memory(builder, [state.state, *draws, draws[0]])])]
    if not isinstance(typ, numba.types.Array):
        element = numba.from_dtype(np.dtype(dtype))
        number = context.get_value_as_data(
            builder, element, context.cast(builder, value, typ, element)
        )
        return [builder.ptrtoint(cgutils.alloca_once_value(builder, number), _WORD)]
    array = context.make_array(typ)(context, builder, value)
    lengths, strides = (cgutils.unpack_tuple(builder, x) for x in (array.shape, array.strides))
    return [builder.ptrtoint(array.data, _WORD), *lengths, *strides]


def _allocator(context: Any, module: Any) -> Any:
    """Allocates results. Its context points to a record for each: MemInfo, `ndim` and lengths."""
    prototype = ir.FunctionType(_WORD, [_WORD] * 5)
    function = cgutils.get_or_insert_function(module, prototype, "fastpath_numba_result")
    if function.is_declaration:
        function.linkage, builder = "internal", ir.IRBuilder(function.append_basic_block())
        table, number, lengths, size, _ = function.args
        record = builder.load(_word(builder, table, number))
        owner = context.nrt.meminfo_alloc_aligned_unchecked(builder, size, 64)
        with builder.if_then(cgutils.is_null(builder, owner), likely=False):
            builder.ret(_WORD(0))
        earlier = builder.inttoptr(builder.load(_word(builder, record, _WORD(0))), owner.type)
        context.nrt.decref(builder, _OWNER, earlier)  # a kernel that gave up may have left one
        builder.store(builder.ptrtoint(owner, _WORD), _word(builder, record, _WORD(0)))
        ndim = builder.load(_word(builder, record, _WORD(1)))
        cgutils.memcpy(
            builder, _word(builder, record, _WORD(2)), _word(builder, lengths, _WORD(0)), ndim
        )
        builder.ret(builder.ptrtoint(context.nrt.meminfo_data(builder, owner), _WORD))
    return function


def _array(context: Any, builder: Any, array_type: Any, record: Any, data: Any) -> Any:
    owner, _, *shape = (
        builder.load(_word(builder, record, _WORD(n))) for n in range(2 + array_type.ndim)
    )
    strides = [_WORD(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))]
    for length in reversed(shape):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(array_type)(context, builder)
    start = builder.inttoptr(data, array.data.type)
    meminfo = builder.inttoptr(owner, cgutils.voidptr_t)
    return populate_array(array, start, shape, strides[1:], strides[-1], meminfo)._getvalue()


def _launcher(name: str, signature: Signature) -> Any:
    types = [numba.types.Array(numba.from_dtype(np.dtype(d)), n, "C") for d, n in signature.results]
    returned = numba.types.Tuple(types) if len(types) > 1 else types[0]

    def generate(context: Any, builder: Any, typed: Any, arguments: Any) -> Any:
        values = cgutils.unpack_tuple(builder, arguments[0])
        operands = zip(typed.args[0], values, signature.arguments, strict=True)
        words = [w for t, x, (d, _) in operands for w in _argument_words(context, builder, t, x, d)]
        records = [_in_memory(builder, [*map(_WORD, [0, x.ndim, *[0] * x.ndim])]) for x in types]
        allocate = builder.ptrtoint(_allocator(context, builder.module), _WORD)
        # The results' types promise C order, and Numba's code may be running without the GIL.
        header = [allocate, _in_memory(builder, records), _WORD(0), _WORD(0)]
        results = _in_memory(builder, header + [_WORD(0)] * 2 * len(types))
        cell = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, _WORD, name)
        call = builder.load(cell), _in_memory(builder, words), results
        status = _call(builder, "fastpath_run_or_raise", *call)
        slots = (_word(builder, results, _WORD(len(header) + 2 * n)) for n in range(len(types)))
        parts = zip(types, records, map(builder.load, slots), strict=True)
        arrays = [_array(context, builder, *part) for part in parts]
        result = context.make_tuple(builder, returned, arrays) if len(arrays) > 1 else arrays[0]
        with builder.if_then(cgutils.is_not_null(builder, status), likely=False):
            context.nrt.decref(builder, returned, result)
            context.call_conv.return_exc(builder)
        return result

    def typed(typing_context: Any, *inputs: Any) -> Any:
        for n, (typ, (dtype, ndim)) in enumerate(zip(inputs, signature.arguments, strict=True)):
            expected = numba.from_dtype(np.dtype(dtype)), ndim
            if (typ.dtype, typ.ndim) != expected if hasattr(typ, "ndim") else ndim:
                raise numba.TypingError(f"input {n} must have {ndim} axes of {dtype}, not be {typ}")
        return returned(numba.types.StarArgTuple.from_types(inputs)), generate

    return intrinsic(typed)


@register_funcify_and_cache_key(NativeOp)
def _funcify(op: NativeOp, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    digest = sha256((op.program_key(node) + loading.environment()).encode()).hexdigest()
    program = _programs.setdefault(name := f"fastpath_{digest[:32]}", op.program(node))
    (cell := _addresses.setdefault(name, ctypes.c_int64())).value = program.address
    loading.export({name: ctypes.addressof(cell)})
    # `program` is among the function's globals only so that it stays alive.
    scope = {
        "launch": _launcher(name, program.signature),
        "program": program,
        "copy": numba_deepcopy,
    }
    function = compile_numba_function_src(_source(op, node), "run_program", scope)
    return numba_njit(function), name


def _source(op: NativeOp, node: Apply) -> str:
    inputs = ", ".join(f"x{n}" for n in range(len(node.inputs)))
    outputs = [f"y{n}" for n in range(len(node.outputs))]
    lines = [f"{', '.join(outputs)} = launch({inputs})"]
    if isinstance(op, GraphOp):
        sources = (subgraph := op.subgraph_of(node)).generator_sources
        in_place = sources.values() if op.destroy_map else ()
        lines[:0] = [f"x{n} = copy(x{n})" for n in subgraph.generators if n not in in_place]
        outputs = [f"x{sources[n]}" if n in sources else y for n, y in enumerate(outputs)]
    return "\n    ".join([f"def run_program({inputs}):", *lines, f"return {', '.join(outputs)}"])

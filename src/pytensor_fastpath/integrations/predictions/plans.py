"""Lays a compiled function out for the native loop, and runs rounds of draws through that."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import prod
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.type import DenseTensorType
from threadpoolctl import ThreadpoolController

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.codegen import threads
from pytensor_fastpath.compiler.codegen.symbols import capsule_address
from pytensor_fastpath.compiler.frontend.graph_programs import GraphProgram
from pytensor_fastpath.compiler.ir.kernels import FIRST_RESULT
from pytensor_fastpath.graphs.patterns import is_generator
from pytensor_fastpath.integrations.nutpie_plans import kernel_call
from pytensor_fastpath.integrations.predictions import loop
from pytensor_fastpath.link import launching
from pytensor_fastpath.link.linker import is_linked_natively
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.rewrites.fusion.regions import is_translated

Point = Mapping[str, Any]

# Python sees to the progress bar and to Ctrl-C between rounds, so chunks are many and short.
_CHUNKS, _LONGEST_CHUNK = 128, 32
# Each thread needs the working memory of a draw, which must stay a small part of the result.
_LEAST_DRAWS_PER_THREAD = 32


def _is_kernel(node: Apply) -> bool:
    """Whether a program can run the node, and moves on the generators that it is given."""
    if isinstance(node.op, NativeOp):
        changed = {n for places in node.op.destroy_map.values() for n in places}
        return changed == {n for n, x in enumerate(node.inputs) if is_generator(x)}
    is_copy = bool(node.op.view_map) or type(node.op) is DeepCopyOp
    return is_copy and not any(map(is_generator, node.inputs)) and is_translated(node)


def has_plan(function: Any) -> bool:
    """Whether kernels compute all of a function, which keeps no state but its generators."""
    if not (isinstance(function, compat.Function) and is_linked_natively(function)):
        return False
    fgraph, updates = function.maker.fgraph, function.maker.fgraph.update_mapping or {}
    results = [x for n, x in enumerate(fgraph.outputs) if n not in updates]
    return (
        all(is_generator(fgraph.outputs[n]) for n in updates)
        and all(x.owner and isinstance(x.type, DenseTensorType) for x in results)
        and len(set(results)) == len(results)
        and all(map(_is_kernel, function.vm.nodes))
    )


def _state_of(generator: np.random.Generator) -> Any:
    return np.array(capsule_address(generator.bit_generator.capsule, b"BitGenerator"), "int64")


def _as_array(value: Any, cell: Any) -> Any:
    """Converts an argument as a call of the function would."""
    value = cell.type.filter(value, strict=cell.strict, allow_downcast=cell.allow_downcast)
    return np.require(value, cell.type.dtype, ["A", "E"])


def _sharing_blas(callers: int) -> Callable[[], AbstractContextManager[Any]]:
    """Gives each caller a share of BLAS's threads, which would else fight for the cores."""
    if callers == 1:
        return nullcontext
    blas = ThreadpoolController().select(user_api="blas")
    limits = [threads.limit() // callers, *(x.num_threads for x in blas.lib_controllers)]
    return partial(blas.limit, limits=max(min(limits), 1))


class LoopPlan:
    """Computes rows of a function's results, which have a row for each draw.

    It learns all shapes from one point, and raises if that fails. A chunk draws from a generator
    that its position seeds, so the number of threads changes nothing.
    """

    def __init__(self, function: Any, point: Point, results: Sequence[Any]) -> None:
        fgraph, count = function.maker.fgraph, len(results[0])
        cells = dict(zip(fgraph.inputs, function.input_storage, strict=True))
        self._calls = [kernel_call(node) for node in function.vm.nodes]
        read = dict.fromkeys(x for _, arguments, _ in self._calls for x in arguments)
        self._inputs = {x: cell for x, cell in cells.items() if x in read and not cell.implicit}
        self._outputs = dict(zip(fgraph.outputs, results, strict=False))
        self._arrays = {
            x: _as_array(point[x.name] if x in self._inputs else cells[x].value, cells[x])
            for x in read
            if x in cells and not is_generator(x)
        }
        self._arrays |= {
            x: np.require(x.data, x.dtype, "A") for x in read if isinstance(x, Constant)
        }
        self._shapes = self._probed()
        if any(isinstance(x, GraphProgram) and x.calls_foreign_code for x, *_ in self._calls):
            raise NotImplementedError("a foreign node may depend on the order of the draws")
        for x, rows in self._outputs.items():
            if (rows.shape[1:], rows.dtype) != (self._shapes[x], x.dtype):
                raise ValueError("the shapes differ from draw to draw")
        generators = [cells[x].value for x in read if x in cells and is_generator(x)]
        self._entropy = generators[0].bit_generator.random_raw(4).tolist() if generators else None
        self._chunk = min(-(-count // _CHUNKS), _LONGEST_CHUNK)
        self._lay_out(max(min(threads.limit(), count // _LEAST_DRAWS_PER_THREAD), 1))
        self.round_length = self._chunk * len(self._chunks)
        self._sharing_blas = _sharing_blas(len(self._chunks))

    def _probed(self) -> dict[Variable, tuple[int, ...]]:
        """The shape of each result of a step. The function's own generators are left alone."""
        generator, values = np.random.default_rng(0), dict(self._arrays)
        for program, arguments, results in self._calls:
            operands = (_state_of(generator) if is_generator(x) else values[x] for x in arguments)
            values.update(zip(results, launching.run(program, *operands), strict=True))
        return {x: values[x].shape for *_, results in self._calls for x in results}

    def _lay_out(self, chunks: int) -> None:
        """A table's first word stands for every generator, and points to the chunk's own."""
        self._kept: list[Any] = []
        self._places: dict[Variable, int] = {}
        table = [0]
        for x, array in self._arrays.items():
            self._places[x] = len(table)
            table += [array.ctypes.data, *array.shape, *array.strides]
        sizes = {}
        for x, shape in self._shapes.items():
            self._places[x], size = len(table), np.dtype(getattr(x.type, "dtype", "int64")).itemsize
            table += [0, *shape, *(size * prod(shape[n + 1 :]) for n in range(len(shape)))]
            sizes[x] = size * prod(shape)
        steps = [self._step(*call) for call in self._calls]
        self._steps, spare = [step for step, _ in steps], max(words for _, words in steps)
        self._chunks = [np.array([*[0] * loop.TABLE, *table], "int64") for _ in range(chunks)]
        for chunk in self._chunks:
            chunk[loop.SPARE] = self._address(np.empty(spare, "int64"))
            for x in sizes.keys() - self._outputs.keys():
                chunk[loop.TABLE + self._places[x]] = self._address(np.empty(sizes[x], "uint8"))

    def _address(self, array: Any) -> int:
        self._kept.append(array)
        return array.ctypes.data

    def _step(
        self, program: Any, arguments: Sequence[Variable], results: Sequence[Variable]
    ) -> tuple[int, int]:
        """The step's address, and the number of words that a call of its program takes."""
        types, made = program.signature
        starts = (0 if is_generator(x) else self._places[x] for x in arguments)
        places = [
            start + n
            for start, (_, ndim) in zip(starts, types, strict=True)
            for n in range(1 + 2 * ndim)
        ]
        records = [
            word
            for x, (_, ndim) in zip(results, made, strict=True)
            for word in (self._places[x], ndim)
        ]
        lists = (self._address(loop.counted(words)) for words in (places, records))
        step = np.array([program.address, *lists], "int64")
        return self._address(step), FIRST_RESULT + len(places) + len(records)

    def _column(self, x: Variable, points: Sequence[Point]) -> list[Any]:
        """An input's array for each point, up to the first that has none."""
        name, cell, first = x.name, self._inputs[x], self._arrays[x]
        dtype, column = first.dtype, []
        try:
            for point in points:
                value = point[name]
                is_plain = (
                    type(value) is np.ndarray and value.dtype == dtype and value.flags.aligned
                )
                is_like = is_plain and value.shape == first.shape
                column.append(value if is_like else _as_array(value, cell))
        except (KeyError, TypeError, ValueError):
            pass
        return column

    def run(self, points: Sequence[Point], first: int) -> int:
        """Fills a round of rows from `first` on. Returns how many are done before any fails."""
        columns = {x: self._column(x, points) for x in self._inputs}
        count = min([len(points), *map(len, columns.values())])
        count -= count % self._chunk if count < len(points) else 0
        chunks, kept = self._chunks[: -(-count // self._chunk)], []
        for start, chunk in zip(range(0, count, self._chunk), chunks, strict=True):
            chunk[: loop.STEP] = start, min(start + self._chunk, count), False
            if self._entropy:
                seed = np.random.SeedSequence(self._entropy, spawn_key=(first + start,))
                kept += [generator := np.random.default_rng(seed), state := _state_of(generator)]
                chunk[loop.TABLE] = state.ctypes.data
        inputs = [
            (self._places[x], self._arrays[x].ndim, id(column)) for x, column in columns.items()
        ]
        outputs = [
            (self._places[x], rows.ctypes.data + first * rows[0].nbytes, rows[0].nbytes)
            for x, rows in self._outputs.items()
        ]
        input_words, output_words = (
            [word for record in side for word in record] for side in (inputs, outputs)
        )
        with self._sharing_blas():
            loop.run_round(input_words, output_words, self._steps, [x.ctypes.data for x in chunks])
        return next((int(chunk[loop.FIRST]) for chunk in chunks if chunk[loop.HAS_FAILED]), count)

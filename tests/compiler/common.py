"""Compiles formulas and hand-built kernels, without PyTensor."""

from functools import cache, partial
from uuid import uuid4

from pytensor_fastpath.compiler.codegen.targets import host
from pytensor_fastpath.compiler.ir.kernels import Signature, argument
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.runtime.programs import KernelSource, program_of
from pytensor_fastpath.compiler.schedule import arrays, flat
from pytensor_fastpath.compiler.schedule.formula import BufferView, Formula
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.link.launching import run

# A schedule for any of these runs on every CPU, as LLVM splits what is too wide.
MACHINES = {"avx512": Machine(64, 32), "avx2": Machine(32, 16), "sse": Machine(16, 16)}


def signature_of(kernel):
    sides = kernel.arguments, kernel.results
    return Signature(*(tuple((x.buffer.dtype, len(x.lengths)) for x in side) for side in sides))


def loaded(kernel):
    source = KernelSource(uuid4().hex, lambda *_: kernel)
    return partial(run, program_of(source, signature_of(kernel)))


def add_input(formula, shape, dtype):
    formula.arguments.append(given := argument(f"x{len(formula.arguments)}", dtype, len(shape)))
    return arrays.view(formula, BufferView.of(given.buffer, shape), shape)


def scheduled(build, *examples, machine=None):
    """The kernel of `build`, which maps arrays like the examples to a list of arrays."""
    formula = Formula()
    for result in build(*(add_input(formula, x.shape, x.dtype.name) for x in examples)):
        arrays.add_output(formula, result)
    return flat.schedule(formula, MACHINES[machine] if machine else host().machine)


def computed(build, *values, machine=None):
    return loaded(scheduled(build, *values, machine=machine))(*values)


@cache
def _maths_kernel(name, shape, dtype, operands):
    formula = Formula()
    given = [add_input(formula, shape, dtype) for _ in range(operands)]
    arrays.add_output(formula, arrays.elementwise(partial(table.call, name), dtype, *given))
    return loaded(flat.schedule(formula, host().machine))


def maths(name, *points):
    return _maths_kernel(name, points[0].shape, points[0].dtype.name, len(points))(*points)[0]

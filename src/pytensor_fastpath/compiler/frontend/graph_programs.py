"""The native program of a subgraph, which is translated when it meets new shapes or layouts."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from operator import mul
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Apply

from pytensor_fastpath.compiler.foreign.programs import ForeignProgram, shape_check
from pytensor_fastpath.compiler.frontend import costs, foreign_calls
from pytensor_fastpath.compiler.frontend.signs import with_free_signs
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.frontend.translation import translated
from pytensor_fastpath.compiler.ir import integers
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.expressions import Expr, cast, differs, load
from pytensor_fastpath.compiler.ir.guards import (
    Guards,
    Traced,
    Unsupported,
    as_length,
    fixed,
    hint,
    require_supported,
    same,
)
from pytensor_fastpath.compiler.ir.kernels import (
    RESULTS,
    TAKES_FORTRAN_ORDER,
    Argument,
    Kernel,
    Signature,
    argument,
)
from pytensor_fastpath.compiler.ir.lengths import LONG
from pytensor_fastpath.compiler.ir.program import Held, Program
from pytensor_fastpath.compiler.ir.statements import Exit, Status
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.ir.traversal import serialised
from pytensor_fastpath.compiler.library import draws
from pytensor_fastpath.compiler.runtime.programs import (
    Arrays,
    NativeProgram,
    Version,
    checks_bounds,
    program_of,
)
from pytensor_fastpath.compiler.runtime.python_calls import PythonProgram
from pytensor_fastpath.compiler.schedule import flat
from pytensor_fastpath.compiler.schedule.lowering import Leniency, Lowering
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.compiler.schedule.tainting import Tainting

# After `_MOST_SPECIAL_VERSIONS`, a new version fixes no short length or layout, and serves every
# range of lengths seen so far. After `_MOST_VERSIONS`, PyTensor interprets calls that fit none.
_MOST_SPECIAL_VERSIONS, _MOST_VERSIONS = 16, 128
# After this many calls that no kernel has served, stock's backend compiles the graph for them.
_MOST_INTERPRETED_CALLS = 2000
_WRONG_SHAPE = "an array's shape differs from the one that was specified"
_NOT_COMPILED = (
    "pytensor-fastpath failed to compile a kernel ({!r}), so that part runs more slowly."
    " Please report this. To avoid it, set PYTENSOR_FLAGS=optimizer_excluding=fastpath_fusion."
)


def report_fault(fault: Exception) -> None:
    """Warns of a fault in the compiler, or raises it where PyTensor would raise a rewrite's."""
    if pytensor.config.on_opt_error == "raise":
        raise fault
    warnings.warn(_NOT_COMPILED.format(fault), RuntimeWarning, stacklevel=2)


class _ProbeFailed(Exception):
    """A foreign node has raised, or its operands have, where it was run for its shapes."""


class GraphProgram(NativeProgram):
    # Outside its loops, a fused graph has a foreign node only for rare shapes. Python then runs it.
    calls_foreign_nodes = False

    def __init__(
        self, subgraph: Subgraph, signature: Signature, leniency: Leniency | None = None
    ) -> None:
        super().__init__(signature)
        self.subgraph, self.leniency = subgraph, leniency
        self._formals = [argument(f"x{n}", *x, True) for n, x in enumerate(signature.arguments)]
        self._values_seen = defaultdict[Expr, set[int]](set)
        self._held: Held = {}
        self._has_failed = False
        self._callees: list[NativeProgram] = []  # kept alive, as versions hold their addresses
        self._function: Any = None  # for the calls that no kernel serves
        self._calls_to_interpret, self._turn = _MOST_INTERPRETED_CALLS, threading.RLock()

    @property
    def calls_foreign_code(self) -> bool:
        """Whether any version so far does."""
        return bool(self._callees)

    def results(self, args: Sequence[Value]) -> list[Value]:
        return translated(*self.subgraph.graph(), args, self.calls_foreign_nodes)

    def version_for(self, arguments: Arrays, takes_fortran_order: bool) -> Version | None:
        for input_type, x in zip(self.subgraph.inputs, arguments, strict=False):
            declared = zip(getattr(input_type, "shape", ()), x.shape, strict=True)
            if any(n not in (None, length) for n, length in declared):
                raise AssertionError(_WRONG_SHAPE)
        if len(self.versions) >= _MOST_VERSIONS:
            return None
        return self._unless_faulty(self._new_version, arguments, takes_fortran_order)

    def _unless_faulty(self, make: Callable[..., Version], *arguments: Any) -> Version | None:
        if self._has_failed:
            return None
        try:
            return make(*arguments)
        except _ProbeFailed:
            return None
        except Exception as fault:
            report_fault(fault)
            self._has_failed = True
            return None

    def _new_version(self, arguments: Arrays, takes_fortran_order: bool) -> Version:
        guards = self._new_guards()
        try:
            return self._compiled(*self._translated(arguments, takes_fortran_order, guards))
        except Unsupported:
            return self._refusing(list(guards.conditions))

    def _new_guards(self) -> Guards:
        return Guards(self._values_seen, len(self.versions) < _MOST_SPECIAL_VERSIONS)

    def _refusing(self, guards: Sequence[Expr]) -> Version:
        """Calls that pass the guards would be refused again, so they are not translated again."""
        kernel = Kernel(self._formals, (), [Exit(Status.REFUSED)], guards)
        version = Version((self.signature, serialised(guards)), lambda machine: kernel)
        version.refuses = True
        return version

    def _compiled(self, program: Program, reorders: bool, is_probe: bool = False) -> Version:
        leniency = (
            self.leniency and self.leniency._replace(deferred=()) if is_probe else self.leniency
        )
        lowered = partial(_kernel, program, self._formals, leniency, reorders)
        key = program.key, self.signature, leniency, reorders
        errors = [x.op.error for x in program.values if isinstance(x.op, o.Require)]

        def version(lowering: type[Lowering]) -> Version:
            return Version(
                (key, lowering.__name__), partial(lowered, lowering), program.block, errors
            )

        checks = (x.op for x in program.values if isinstance(x.op, o.CheckIndices))
        # Track bad indices from the start if every call has one, or if draws forbid a rerun.
        if self.leniency and any(
            (op.is_known_bad or program.has_effects) and not op.is_strict for op in checks
        ):
            return version(Tainting)
        first = version(Lowering)
        first.tracking = partial(self._unless_faulty, version, Tainting) if self.leniency else None
        return first

    def kernel_for(self, arguments: Arrays, machine: Machine) -> Kernel:
        """The kernel that a call with these arguments would compile, for `ir.printer.show`."""
        program, reorders = self._translated(arguments, False, self._new_guards())
        return _kernel(program, self._formals, self.leniency, reorders, Lowering, machine)

    def _translated(
        self, arguments: Arrays, takes_fortran_order: bool, guards: Guards
    ) -> tuple[Program, bool]:
        args = []
        for n, (formal, type_) in enumerate(zip(self._formals, self.subgraph.inputs, strict=False)):
            shape = _traced_shape(formal, arguments[n], getattr(type_, "shape", ()), guards)
            args.append(_argument(n, formal, arguments[n], shape, guards))
        probed: set[Apply] = set()
        with foreign_calls.probing(partial(self._probed, arguments, guards, probed)):
            results = self.results(args)
        if probed:
            called = {call.node for call in foreign_calls.calls_in(v.postorder(results))}
            require_supported(probed <= called, "no call would confirm the shapes of a probe")
        # This guard comes after the probes, whose own calls would fail it.
        orders = [x.op.order for x in args if isinstance(x.op, o.Input) and x.op.order]
        reorders = any(list(order) != sorted(order) for order in orders) and guards.add(
            differs(load(RESULTS, TAKES_FORTRAN_ORDER), 0), takes_fortran_order
        )
        return self._program(results, guards), reorders

    def _program(self, results: Sequence[Value], guards: Guards) -> Program:
        program = Program(with_free_signs(results), guards, self._held, self._callee)
        if checks_bounds():
            o.verify(program.values)
        program.has_effects = bool(self.subgraph.generators)
        program.calls_foreign_code = self.calls_foreign_code
        return program

    def _callee(self, call: Value) -> int:
        assert isinstance(call.op, o.Invoke)
        if isinstance(callee := call.op.callee, foreign_calls.ForeignCall):
            foreign = self._foreign(callee.node, callee.shapes, callee.kept)
            callee = shape_check(foreign, callee.shapes) if callee.only_checks else foreign
            self._callees.append(callee)
        if isinstance(callee, NativeProgram):
            return callee.address
        results = [x for x in call.args if isinstance(x.op, o.ResultMemory)]
        sides = call.args[: -len(results)], results
        signature = Signature(*(tuple((x.dtype, x.ndim) for x in side) for side in sides))
        return program_of(callee, signature).address

    def _foreign(self, node: Apply, shapes: Any = None, kept: Any = None) -> ForeignProgram:
        return ForeignProgram([node], node.outputs, self.leniency is not None, shapes, kept)

    def _probed(
        self,
        arguments: Arrays,
        guards: Guards,
        probed: set[Apply],
        node: Apply,
        args: Sequence[Value],
    ) -> list[Any]:
        """The shapes of a foreign node's results, from a kernel that runs just up to that node."""
        foreign, shapes = self._foreign(node), list[Any]()
        probed.add(node)

        def note_shapes(*operands: Any) -> Arrays:
            shapes[:] = [x.shape for x in foreign.perform(*operands)]
            return [np.array(True)]

        done = (("bool", 0),)
        noting = PythonProgram(note_shapes, foreign.signature._replace(results=done))
        results = v.call(noting, foreign_calls.in_first_step(args), [((), "bool")])
        prefix = NativeProgram(self.signature._replace(results=done))
        prefix.linked(self._compiled(self._program(results, guards), False, True), prefix.address)
        # Other generators stand in for the call's own, whose draws must not be used up.
        generators = {n: np.random.default_rng(0) for n in self.subgraph.generators}
        states = {
            n: np.array(x.bit_generator.ctypes.bit_generator.value) for n, x in generators.items()
        }
        try:
            prefix.run([states.get(n, x) for n, x in enumerate(arguments)], [np.array(False)])
        except Exception as error:
            raise _ProbeFailed from error
        # A kernel skips a call with an empty result, and would miss that a later one has entries.
        require_supported(all(map(prod, shapes)), "a foreign node gives an empty array")
        return shapes

    def refused(self, version: Version, arguments: Arrays, results: int) -> int:
        if not version.refuses:  # A foreign node's shapes vary, so no kernel can serve this graph.
            self._has_failed, self._calls_to_interpret = True, min(self._calls_to_interpret, 0)
            self.unlink()
        return super().refused(version, arguments, results)

    def _stock_function(self) -> Any:
        if self._calls_to_interpret == 0:
            mode = Mode("numba" if self.leniency else "cvm", "fast_run").excluding("fastpath")
            self._function, self._calls_to_interpret = self.subgraph.function(mode, True), -1
        self._function = self._function or self.subgraph.interpreter(may_overwrite=True)
        return self._function

    def interpreted(self, arguments: Arrays) -> Arrays:
        """PyTensor raises here, in its own words, for shapes that do not fit."""
        inputs = [np.array(x) for x in arguments[: len(self.subgraph.inputs)]]
        for n in self.subgraph.generators:
            inputs[n] = draws.generator_seeded_from(int(inputs[n]))
        with self._turn, np.errstate(all="ignore"):
            outputs = self._stock_function()(*inputs)
            self._calls_to_interpret -= self._calls_to_interpret > 0
        results: Any = [0 if isinstance(x, np.random.Generator) else x for x in outputs]
        return [*results, *[np.array(False)] * (len(self.signature.results) - len(results))]


def _kernel(
    program: Program,
    formals: Sequence[Argument],
    leniency: Leniency | None,
    reorders: bool,
    lowering: type[Lowering],
    machine: Machine,
) -> Kernel:
    formula = lowering(program, formals, leniency).formula_of(reorders)
    return flat.schedule(formula, machine, program.guards)


def _traced_shape(formal: Argument, x: Any, declared: Sequence[Any], guards: Guards) -> list[Any]:
    """An argument's lengths. A long one stays out of the code, even if its type fixes it."""
    lengths = [Traced(n, now, guards, 0) for n, now in zip(formal.lengths, x.shape, strict=True)]
    for n, known in zip(lengths, declared, strict=True):
        if known is None and guards.range_of(n).least >= LONG and n >= LONG:
            n.least = LONG
    pairs = zip(lengths, declared, strict=True)
    return [as_length(n) if known is None else same(n, known) for n, known in pairs]


def _argument(number: int, formal: Argument, x: Any, shape: Sequence[Any], guards: Guards) -> Value:
    steps = zip(formal.strides or (), x.strides, strict=True)
    strides: Any = [Traced(stride, actual // x.itemsize, guards) for stride, actual in steps]
    is_small = x.ndim <= integers.MOST_AXES and x.size <= integers.MOST_ENTRIES
    may_be_a_shape = is_small and x.dtype.kind in "iub"
    order: Any = None
    if may_be_a_shape:  # read it in place, as guards run before arguments are copied
        order = tuple(range(x.ndim))
    elif guards.is_special and x.size >= costs.LEAST_READ_IN_PLACE:
        order, strides = _in_place(shape, strides)
    value = Value(o.Input(number, order, tuple(strides) if order else ()), (), shape, x.dtype.name)
    if may_be_a_shape:
        offsets = (sum(map(mul, n, (s.expr for s in strides))) for n in np.ndindex(x.shape))
        places = (load(formal.buffer, offset) for offset in offsets)
        entries = [
            Traced(cast(at, "int64"), int(n), guards) for at, n in zip(places, x.flat, strict=True)
        ]
        value.entries = lambda: entries
    return value


def _in_place(shape: Sequence[Any], strides: Sequence[Traced]) -> tuple[Any, Sequence[Any]]:
    """The order of the axes in memory, and the strides unless the array is dense."""
    varying = [n for n, length in enumerate(shape) if length != 1]
    ordered = sorted(varying, key=lambda n: -abs(hint(strides[n])))
    order = tuple(ordered[varying.index(n)] if n in varying else n for n in range(len(shape)))
    dense = {n: prod(shape[k] for k in ordered[place + 1 :]) for place, n in enumerate(ordered)}
    if all(hint(strides[n]) == hint(dense[n]) for n in varying):
        for n in varying:
            same(strides[n], dense[n])
        return order, ()
    effective = [s if n in varying else 0 for n, s in enumerate(strides)]
    return order, [fixed(s) if abs(s) <= integers.MOST_ENTRIES else s for s in effective]

"""The native program of a subgraph, which is translated when it meets new shapes or layouts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.foreign.programs import ForeignProgram, shape_check
from pytensor_fastpath.compiler.frontend import foreign_calls
from pytensor_fastpath.compiler.frontend.arguments import traced_argument
from pytensor_fastpath.compiler.frontend.fallback import Fallback, report_fault
from pytensor_fastpath.compiler.frontend.probes import ProbeFailed, Prober
from pytensor_fastpath.compiler.frontend.signs import with_free_signs
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.frontend.translation import translated
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir.expressions import Expr, differs, load
from pytensor_fastpath.compiler.ir.guards import (
    Guards,
    Unsupported,
)
from pytensor_fastpath.compiler.ir.kernels import (
    RESULTS,
    TAKES_FORTRAN_ORDER,
    Argument,
    Kernel,
    Signature,
    argument,
)
from pytensor_fastpath.compiler.ir.program import Held, Program
from pytensor_fastpath.compiler.ir.statements import Exit, Status
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.ir.traversal import serialised
from pytensor_fastpath.compiler.runtime.programs import (
    Arrays,
    NativeProgram,
    Version,
    checks_bounds,
    program_of,
)
from pytensor_fastpath.compiler.schedule import flat
from pytensor_fastpath.compiler.schedule.lowering import Leniency, Lowering
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.compiler.schedule.tainting import Tainting

# After `_MOST_SPECIAL_VERSIONS`, a new version fixes no short length or layout, and serves every
# range of lengths seen so far. After `_MOST_VERSIONS`, PyTensor interprets calls that fit none.
_MOST_SPECIAL_VERSIONS, _MOST_VERSIONS = 16, 128
_WRONG_SHAPE = "an array's shape differs from the one that was specified"


class GraphProgram(NativeProgram):
    # Outside its loops, a fused graph has a foreign node only for rare shapes. Python then runs it.
    allows_foreign_nodes = False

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
        self._is_numba = leniency is not None  # only Numba's graphs tolerate a bad index
        self._fallback = Fallback(subgraph, self._is_numba)

    @property
    def calls_foreign_code(self) -> bool:
        """Whether a version that has been compiled so far calls a foreign node."""
        return bool(self._callees)

    def results(self, args: Sequence[Value]) -> list[Value]:
        return translated(*self.subgraph.graph(), args, self.allows_foreign_nodes)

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
        except ProbeFailed:
            return None
        except Exception as fault:
            report_fault(fault)
            self._has_failed = True
            return None

    def _new_version(self, arguments: Arrays, takes_fortran_order: bool) -> Version:
        guards = self._new_guards()
        try:
            program, reorders = self._translated(arguments, takes_fortran_order, guards)
            return self._compiled(program, reorders, self.leniency)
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

    def _compiled(self, program: Program, reorders: bool, leniency: Leniency | None) -> Version:
        lowered = partial(_kernel, program, self._formals, leniency, reorders)
        key = program.key, self.signature, leniency, reorders
        errors = [x.op.error for x in program.values if isinstance(x.op, o.Require)]

        def version(lowering: type[Lowering]) -> Version:
            return Version(
                (key, lowering.__name__), partial(lowered, lowering), program.block, errors
            )

        checks = (x.op for x in program.values if isinstance(x.op, o.CheckIndices))
        # Track bad indices from the start if every call has one, or if draws forbid a rerun.
        if leniency and any(
            (op.is_known_bad or program.has_effects) and not op.is_strict for op in checks
        ):
            return version(Tainting)
        first = version(Lowering)
        first.tracking = partial(self._unless_faulty, version, Tainting) if leniency else None
        return first

    def kernel_for(self, arguments: Arrays, machine: Machine) -> Kernel:
        """The kernel that a call with these arguments would compile, for `ir.printer.show`."""
        program, reorders = self._translated(arguments, False, self._new_guards())
        return _kernel(program, self._formals, self.leniency, reorders, Lowering, machine)

    def _translated(
        self, arguments: Arrays, takes_fortran_order: bool, guards: Guards
    ) -> tuple[Program, bool]:
        inputs = enumerate(zip(self._formals, arguments, self.subgraph.inputs, strict=False))
        args = [traced_argument(n, formal, x, type_, guards) for n, (formal, x, type_) in inputs]
        program_for = partial(self._probe_program, guards)
        prober = Prober(arguments, self.subgraph.generators, self._is_numba, program_for)
        with foreign_calls.probing(prober):
            results = self.results(args)
        prober.require_confirmed(results)
        # This guard comes after the probes, whose own calls would fail it.
        orders = [x.op.order for x in args if isinstance(x.op, o.Input) and x.op.order]
        reorders = any(list(order) != sorted(order) for order in orders) and guards.add(
            differs(load(RESULTS, TAKES_FORTRAN_ORDER), 0), takes_fortran_order
        )
        return self._program(results, guards), reorders

    def _probe_program(self, guards: Guards, result: Value) -> NativeProgram:
        """A program of one version, which computes only this value of the translation."""
        leniency = self.leniency and self.leniency._replace(deferred=())
        version = self._compiled(self._program([result], guards), False, leniency)
        program = NativeProgram(self.signature._replace(results=((result.dtype, result.ndim),)))
        program.linked(version, program.address)
        return program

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
            node, shapes = callee.node, callee.shapes
            foreign = ForeignProgram([node], node.outputs, self._is_numba, shapes, callee.kept)
            callee = shape_check(foreign, shapes) if callee.only_checks else foreign
            self._callees.append(callee)
        if isinstance(callee, NativeProgram):
            return callee.address
        results = [x for x in call.args if isinstance(x.op, o.ResultMemory)]
        sides = call.args[: -len(results)], results
        signature = Signature(*(tuple((x.dtype, x.ndim) for x in side) for side in sides))
        return program_of(callee, signature).address

    def refused(self, version: Version, arguments: Arrays, results: int) -> int:
        if not version.refuses:  # A foreign node's shapes vary, so no kernel can serve this graph.
            self._has_failed = True
            self._fallback.stop_interpreting()
            self.unlink()
        return super().refused(version, arguments, results)

    def interpreted(self, arguments: Arrays) -> Arrays:
        """PyTensor raises here, in its own words, for shapes that do not fit."""
        results = self._fallback(arguments)
        bad_index_flags = [np.array(False)] * (len(self.signature.results) - len(results))
        return [*results, *bad_index_flags]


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

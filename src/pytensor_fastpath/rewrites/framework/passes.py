"""Runs the rules of one stage over a graph, as a pass in PyTensor's rewrite pipeline."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.features import ReplaceValidate
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter, copy_stack_trace
from pytensor.graph.rewriting.db import RewriteDatabase, RewriteDatabaseQuery
from pytensor.graph.traversal import ancestors
from pytensor.graph.utils import InconsistencyError
from pytensor.link.basic import JITLinker, Linker, PerformLinker
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Sum

from pytensor_fastpath import compat, support, switch
from pytensor_fastpath.compiler.codegen import abi
from pytensor_fastpath.graphs.patterns import op_of
from pytensor_fastpath.graphs.retention import release_held
from pytensor_fastpath.link import choosing
from pytensor_fastpath.rewrites.framework import gpu, remarks
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired, make_remark
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, GraphRule, Rule, Stage


class _ForcingTag(str):
    """A mode's tag. Unlike a plain string, it imports the plugin where the mode is unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),)


FORCED = _ForcingTag("fastpath_forced")


class RulePass(GraphRewriter):
    """Offers every node, inputs first, to the rules that track its Op. Graph rules follow."""

    def __init__(
        self, stage: Stage, rules: Sequence[Rule | GraphRule], tags: Sequence[str] = ()
    ) -> None:
        self.stage = stage
        self.names = {rule.name for rule in rules}
        in_stage = [rule for rule in rules if stage in rule.stages]
        self.rules = [rule for rule in in_stage if isinstance(rule, Rule)]
        self.graph_rules = [rule for rule in in_stage if isinstance(rule, GraphRule)]
        self.tracks = tuple({op_type for rule in self.rules for op_type in rule.tracks})
        self.tags = frozenset(tags)

    def add_requirements(self, fgraph: FunctionGraph) -> None:
        fgraph.attach_feature(ReplaceValidate())

    def apply(self, fgraph: FunctionGraph) -> None:
        # The `MODEL` stage has no mode, so the default mode shows whether kernels can compile.
        if (backend := self._backend(fgraph)) is None:
            return
        if self.stage is Stage.MODEL:
            backend = None
        context = Context(fgraph, self.stage, backend, runs=self.names.__contains__)
        record = remarks.BY_GRAPH.setdefault(fgraph, remarks.Record())
        context.fits_gpu = context.is_on_gpu and gpu.has_room_for(fgraph)
        record.is_on_gpu, record.fits_gpu = context.is_on_gpu, context.fits_gpu
        if any(isinstance(node.op, self.tracks) for node in fgraph.apply_nodes):
            self._offer_nodes(context, record)
        for rule in self.graph_rules:
            if context.fits_gpu and not rule.suits_gpu:
                continue
            for site, outcome in rule.transform(context):
                if isinstance(outcome, Fired):
                    self._replace([site], context, rule, outcome)
                else:
                    record.remarks.append(make_remark(rule.family, rule.name, outcome, site))

    def _offer_nodes(self, context: Context, record: remarks.Record) -> None:
        fgraph = context.fgraph
        # A replacement may match another rule, so a node is offered again if its inputs change.
        offered: dict[Apply, list[Variable]] = {}
        refusals: dict[tuple[Apply, Rule], Declined] = {}
        changed = True
        while changed:
            changed = False
            for node in fgraph.toposort():
                if not isinstance(node.op, self.tracks) or node not in fgraph.apply_nodes:
                    continue
                if offered.get(node) != node.inputs:
                    offered[node] = list(node.inputs)
                    if self._rewrite(node, context, refusals):
                        changed = True
                        del offered[node]  # it survives if the rule replaced only an operand
        for (node, rule), refusal in refusals.items():
            # A rule may still fire in a later stage, so report only its last stage's refusal.
            if node in fgraph.apply_nodes and self.stage is max(rule.stages):
                record.remarks.append(make_remark(rule.family, rule.name, refusal, node.outputs[0]))

    def _backend(self, fgraph: FunctionGraph) -> Backend | None:
        """None if the plugin is off, or its Ops should not run on this backend."""
        if not (switch.is_enabled() or FORCED in self.tags):
            return None
        # Tags first: JAX samplers and inner graphs run a mode's rewrites outside any compile.
        if Backend.JAX.value in self.tags:
            return Backend.JAX if _has_jax_forms() else None
        if Backend.NUMBA.value in self.tags:
            return Backend.NUMBA
        linker = compat.active_mode(fgraph).linker
        if isinstance(linker, JITLinker):
            # A Numba or JAX linker without its tag is the default mode's, outside a compile.
            return None if is_foreign(linker) else Backend.C
        if pytensor.config.cxx and "py_only" not in linker.required_rewrites:
            return Backend.C
        # Without a compiler our Ops run their NumPy references, which stock's products beat.
        return Backend.PYTHON if isinstance(linker, PerformLinker) or FORCED in self.tags else None

    def _rewrite(
        self, node: Apply, context: Context, refusals: dict[tuple[Apply, Rule], Declined]
    ) -> bool:
        if isinstance(node.op, Elemwise) and len(node.outputs) > 1:
            return False  # a fused loop, or an iteration as in the gradient of `gammainc`
        for rule in self.rules:
            if context.fits_gpu and not rule.suits_gpu:
                continue
            outcome = rule.transform(node, context) if isinstance(node.op, rule.tracks) else None
            if isinstance(outcome, Declined):
                refusals[node, rule] = outcome
            elif isinstance(outcome, Fired):
                if self.stage is Stage.MODEL and _awaits_logprob_inference(node):
                    return False
                return self._replace(node.outputs, context, rule, outcome)
        return False

    def _replace(
        self, sites: Sequence[Variable], context: Context, rule: Rule | GraphRule, fired: Fired
    ) -> bool:
        fgraph = context.fgraph
        pairs = list(zip(fired.replaces or sites, fired.outputs, strict=True))
        for old, new in pairs:
            if new.owner is not None:
                copy_stack_trace(old, new)
        added = [x for x in ancestors(fired.outputs, fgraph.variables) if x not in fgraph.variables]
        carried = [r for old, _ in pairs for r in getattr(op_of(old), "remarks", ())]
        is_folded = all(context.will_fold(old) for old, _ in pairs)
        try:
            fgraph.replace_all_validate(pairs, reason=f"fastpath_{rule.name}")
        except InconsistencyError:
            return False  # an in-place Op would overwrite an array that is still needed
        context.version += 1
        if fired.message is not None:
            carried.append(make_remark(rule.family, rule.name, fired, sites[0]))
        # Remarks are stored on the new Ops, so that they survive cloning and vanish with pruning.
        new_ops = [op for op in map(op_of, added) if hasattr(op, "remarks")]
        for op in new_ops:
            op.remarks = tuple({id(remark): remark for remark in (*op.remarks, *carried)}.values())
        if not (new_ops or is_folded):
            remarks.BY_GRAPH[fgraph].remarks += carried
        if context.backend is Backend.JAX:
            _narrow_sums(added, fgraph, f"fastpath_{rule.name}")
        if context.is_on_gpu:
            gpu.keep_digits(added, fgraph, f"fastpath_{rule.name}")
        return True


class Claim(RulePass):
    """The last pass. It marks a function's graph for our own linker."""

    def apply(self, fgraph: FunctionGraph) -> None:
        release_held()
        is_native = self._backend(fgraph) in (Backend.C, Backend.NUMBA)
        if is_native and not compat.is_inner_graph(fgraph):
            choosing.claim(fgraph)


class ClaimDatabase(RewriteDatabase):
    def query(self, query: RewriteDatabaseQuery) -> Claim:
        return Claim(Stage.AFTER_INPLACE, (), list(query.include))


def _narrow_sums(variables: Sequence[Variable], fgraph: FunctionGraph, reason: str) -> None:
    """Gives float32 sums a float32 accumulator, since stock's JAX form returns that dtype."""
    for x in variables:
        is_sum = x in fgraph.variables and isinstance(op_of(x), Sum)
        if is_sum and x.dtype == x.owner.inputs[0].dtype == "float32":
            narrow = x.owner.inputs[0].sum(x.owner.op.axis, "float32", acc_dtype="float32")
            fgraph.replace(x, narrow, reason=reason)


def _awaits_logprob_inference(node: Apply) -> bool:
    """Whether PyMC may yet derive a density for the node, which needs stock's Ops there."""
    logprob = sys.modules.get("pymc.logprob.utils")
    return logprob is not None and logprob.check_potential_measurability(node.inputs)


def _has_jax_forms() -> bool:
    import_module(support.JAX_DISPATCH)  # our import hook registers the JAX forms, if it can
    return support.JAX_DISPATCH not in support.unhooked


def is_foreign(linker: Linker) -> bool:
    """Whether the linker's backend cannot run our Ops."""
    if not isinstance(linker, JITLinker):
        return bool(abi.obstacle())
    if "jax" in linker.required_rewrites:
        return not _has_jax_forms()
    return "numba" not in linker.required_rewrites or bool(abi.obstacle())


def rewrites_data(mode: Mode) -> bool:
    """Whether the mode hoists fixed data, and then runs the rules on it."""
    query, linker = mode.provided_optimizer, mode.linker
    if not isinstance(query, RewriteDatabaseQuery) or "fast_run" not in query.include:
        return False
    tags = {"fastpath", "fastpath_data", "fastpath_hoist_data"}
    return not is_foreign(linker) and tags.isdisjoint(query.exclude)


class StageDatabase(RewriteDatabase):
    """Builds a stage's pass for each mode.

    A nested database is handed the mode's whole query, which a plain pass never sees: the
    backend's tag, the excluded families, and whether the mode forces the rewrites.
    """

    def __init__(self, stage: Stage, rules: Sequence[Rule | GraphRule]) -> None:
        super().__init__()
        self.stage = stage
        self.rules = rules

    def query(self, query: RewriteDatabaseQuery) -> RulePass:
        rules = [
            rule
            for rule in self.rules
            if "fast_run" in query.include
            and f"fastpath_{rule.family}" not in query.exclude
            and f"fastpath_{rule.name}" not in query.exclude
            and not (Stage.FUSION in rule.stages and "fusion" in query.exclude)
        ]
        return RulePass(self.stage, rules, list(query.include))

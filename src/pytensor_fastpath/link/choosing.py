"""Has PyTensor's Numba and C linkers hand the graphs that we have rewritten to our own."""

from functools import wraps
from typing import Any

from pytensor.compile.ops import DeepCopyOp
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.link.basic import JITLinker
from pytensor.link.c.op import COp

from pytensor_fastpath import compat, switch
from pytensor_fastpath.link.linker import NativeLinker


def claim(fgraph: FunctionGraph) -> None:
    """Marks the graph for our linker. The marks are on its nodes, so that copies keep them."""
    for node in fgraph.apply_nodes:
        node.tag.fastpath_links = True


def _takes_graph(linker: Any, profile: object) -> bool:
    """Whether our linker takes the graph. A profile or one of these options needs stock's."""
    options = ("callback", "callback_input", "allow_partial_eval", "lazy")
    if profile or any(getattr(linker, name, None) for name in options):
        return False
    nodes = linker.fgraph.apply_nodes
    only_copies = switch.is_enabled() and all(isinstance(node.op, DeepCopyOp) for node in nodes)
    is_claimed = only_copies or any(hasattr(node.tag, "fastpath_links") for node in nodes)
    skips_nodes = not isinstance(linker, JITLinker) and any(_may_be_lazy(node.op) for node in nodes)
    return is_claimed and getattr(linker, "c_thunks", True) is not False and not skips_nodes


def _may_be_lazy(op: Op) -> bool:
    """Only an Op that makes its own thunk can ask stock's C linker for some of its inputs alone."""
    has_own_thunk = type(op).make_thunk not in (Op.make_thunk, COp.make_thunk)
    return isinstance(op, compat.IfElse) or (has_own_thunk and type(op).perform is Op.perform)


def take_over(linker_class: Any) -> None:
    """Patches the class's `accept`, since modes that exist already hold instances of it."""
    accept = linker_class.accept

    @wraps(accept)
    def hand_over(self: Any, fgraph: Any, no_recycling: Any = None, profile: Any = None) -> Any:
        linker = accept(self, fgraph, no_recycling, profile)
        is_ours = type(linker) is linker_class and _takes_graph(linker, profile)
        return NativeLinker(linker) if is_ours else linker

    linker_class.accept = hand_over

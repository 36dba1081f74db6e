"""Reads from a thread's stack which PyMC call is in progress, and what that call is doing.

A second thread looks at the stack now and then. So nothing is patched, and a call is found however
it was imported, also within another library.
"""

import re
import sys
import threading
from collections import defaultdict
from functools import cache
from time import perf_counter
from traceback import walk_stack
from types import FrameType

GRAPHS, COMPILING, DRAWING, OTHER = ACTIVITIES = "graphs", "compiling", "drawing", "other"
BUILDING, OUTSIDE = "building the model", "outside PyMC"
_INTERVAL = 0.01  # in seconds

# Patterns for the start of "module:function". The first that any frame matches decides.
_ACTIVITIES = {
    COMPILING: r"pytensor_fastpath.*(\.version_for|:compiled)$|numba\.core\.(compiler|ccallback)"
    r"|pytensor\.link\.(c\.(cmodule|basic:CLinker)|numba\.linker)|jax\._src\.(compiler|interpreters)",
    GRAPHS: r"pytensor\.(graph\.(rewriting|replace|op:Op\.__call__)|gradient|scan\.basic)"
    r"|pytensor\.compile.*:(function|FunctionMaker\..*)$|pymc\.(logprob|pytensorf:compile)"
    r"|pymc\.(distributions.*\.(__new__|dist)$|initial_point:make_initial_point_expression)",
    DRAWING: r"pytensor\.compile.*:Function\.__call__|nutpie\.sample:_BackgroundSampler\.wait"
    r"|pymc\.sampling\.(mcmc:(_sample_many|_mp_sample)|population|jax:_sample_)|scipy\.optimize"
    r"|pymc\.smc\.(parallel|kernels)|pymc\.variational\.inference:Inference\._iterate",
}
_BUILDS = re.compile(
    r"pymc\.(distributions|dims|gp|data|math|ode)|pymc\.model\.core:(Deterministic|Potential)"
    r"|pymc\.model\.core:\w+\.__(init|call)__|pytensor\.(tensor|xtensor|scan|sparse|graph\.op)"
)
_WAITS_FOR_PROCESSES = re.compile(r"pymc\.\w+\.parallel:")


def _names(frame: FrameType | None, outer: set[FrameType]) -> list[str]:
    """Each frame as "module:function", outermost first, up to those that are `outer`."""
    names = []
    while frame is not None and frame not in outer:
        names.append(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}")
        frame = frame.f_back
    return names[::-1]


@cache
def _rank(name: str) -> int:
    matches = (n for n, pattern in enumerate(_ACTIVITIES.values()) if re.match(pattern, name))
    return next(matches, len(_ACTIVITIES))


def _activity(names: list[str]) -> str:
    return [*_ACTIVITIES, OTHER][min(map(_rank, names), default=-1)]


def _call(names: list[str]) -> str:
    """The outermost function of PyMC, or else of the libraries that it runs on."""
    for library in ("pymc", "nutpie", "pytensor"):
        for name in names:
            module, _, function = name.partition(":")
            if module.partition(".")[0] == library and "<" not in function:
                if _BUILDS.match(name):
                    return BUILDING
                owner, _, method = function.rpartition(".")
                owner = "model" if owner.endswith("Model") else owner
                return f"{owner or library.replace('pymc', 'pm')}.{method}"
    return OUTSIDE


class Tally:
    """The present thread's seconds from now until `stop`, by call and then by activity."""

    def __init__(self) -> None:
        self.seconds = defaultdict[str, dict[str, float]](lambda: dict.fromkeys(ACTIVITIES, 0.0))
        self.has_waited_for_processes = False
        self._is_stopped = threading.Event()
        outer = {frame for frame, _ in walk_stack(sys._getframe())}
        arguments = threading.get_ident(), outer, perf_counter()
        self._watcher = threading.Thread(target=self._watch, args=arguments, daemon=True)
        self._watcher.start()

    def _watch(self, thread: int, outer: set[FrameType], last: float) -> None:
        is_over = False
        while not is_over:
            is_over = self._is_stopped.wait(_INTERVAL)
            frames = sys._current_frames()
            names = _names(frames.pop(thread, None), outer)
            activity = _activity(names)
            # nutpie's chains are threads, and compile what they first meet.
            others = (_activity(_names(frame, outer)) for frame in frames.values())
            if activity == DRAWING and COMPILING in others:
                activity = COMPILING
            frames.clear()  # a frame keeps its variables alive
            self.has_waited_for_processes |= any(map(_WAITS_FOR_PROCESSES.match, names))
            self.seconds[_call(names)][activity] += (now := perf_counter()) - last
            last = now

    def stop(self) -> None:
        self._is_stopped.set()
        self._watcher.join()

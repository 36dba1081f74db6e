"""Graph rewrites that make readable PyTensor and PyMC models run like hand-tuned ones.

Importing the package switches them on.
"""

from pytensor_fastpath import activation
from pytensor_fastpath.activation import mode
from pytensor_fastpath.cumulative.ops import reverse_cumsum
from pytensor_fastpath.joins.ops import equal_pairs
from pytensor_fastpath.loops.functions import map_sum
from pytensor_fastpath.pairwise.functions import sqdist
from pytensor_fastpath.products.functions import gather, scatter_add
from pytensor_fastpath.switch import disable, disabled, enable, is_enabled
from pytensor_fastpath.switch import load_ipython_extension as load_ipython_extension
from pytensor_fastpath.switch import unload_ipython_extension as unload_ipython_extension
from pytensor_fastpath.tools.explain import explain
from pytensor_fastpath.tools.freeze import freeze
from pytensor_fastpath.tools.verify import verify

__all__ = [
    "disable",
    "disabled",
    "enable",
    "equal_pairs",
    "explain",
    "freeze",
    "gather",
    "is_enabled",
    "map_sum",
    "mode",
    "reverse_cumsum",
    "scatter_add",
    "sqdist",
    "verify",
]

activation.install()

"""The families of rules. Each is a package with `rules.RULES` and, if it has Ops, `jax_forms`."""

from importlib import import_module

# The first rule that fires wins.
FAMILIES = (
    "loops",
    "cumulative",
    "joins",
    "products",
    "pairwise",
    "series",
    "gaussian",
    "strides",
    "likelihoods",
    "draws",
    "odes",
    "fusion",
)

RULES = [rule for name in FAMILIES for rule in import_module(f"{__package__}.{name}.rules").RULES]

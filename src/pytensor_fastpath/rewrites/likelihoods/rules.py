"""The family's rules, in the order in which they are tried."""

from pytensor_fastpath.rewrites.likelihoods.collapsing import collapse_rows, sufficient_statistics
from pytensor_fastpath.rewrites.likelihoods.sorting import sort_rows
from pytensor_fastpath.rewrites.likelihoods.tables import tabulate_terms
from pytensor_fastpath.rewrites.likelihoods.tails import double_complement

RULES = [double_complement, sufficient_statistics, collapse_rows, sort_rows, tabulate_terms]

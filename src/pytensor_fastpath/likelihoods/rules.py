"""The family's rules, in the order in which they are tried."""

from pytensor_fastpath.likelihoods.collapsing import collapse_rows, sufficient_statistics
from pytensor_fastpath.likelihoods.tables import tabulate_terms
from pytensor_fastpath.likelihoods.tails import double_complement

RULES = [double_complement, sufficient_statistics, collapse_rows, tabulate_terms]

"""Sums over rows of constant data, computed from fewer rows. The results are stock Ops."""

"""Computations over all pairs of two sets, fused so that the pairs are never stored."""

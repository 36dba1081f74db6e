"""Chooses the loops that compute a formula: their order, vectors and threads."""

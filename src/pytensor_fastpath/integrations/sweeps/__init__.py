"""Runs the sweeps of PyMC's entrywise step methods without evaluating the model for each entry."""

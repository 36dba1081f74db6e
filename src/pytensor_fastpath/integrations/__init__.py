"""Sampling runs of PyMC and nutpie. `hooks` alone changes anything of theirs."""

"""Translates PyTensor's graphs and the Python subset into the IR."""

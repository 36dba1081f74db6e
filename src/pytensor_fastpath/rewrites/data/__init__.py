"""Data that cannot change while a function is in use: what depends on it alone is computed once.

`fixing` puts the data in a graph, `hoisting` computes with it, and `packing` takes the values out
of the compiled code again.
"""

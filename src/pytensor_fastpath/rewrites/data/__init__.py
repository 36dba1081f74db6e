"""Data that cannot change while a function is in use: what depends on it alone is computed once.

`fixing` puts the data in a graph, and `hoisting` computes with it.
"""

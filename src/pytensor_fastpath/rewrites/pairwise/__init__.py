"""Formulas over all pairs of two sets. A graph becomes a loop in these steps:

1. `formulas`, `operands` and `scalars` read each variable as a formula (`values`) over a row, a
   column and a feature. `analysis` and `differences` recover masks and points from constants.
2. `inlining`, `contractions` and `batches` spell out softmax, `argmax` and products, and take off a
   batch axis, so that they read as formulas too.
3. `plan` and `algebra` find what the rest of the graph needs, apply masks, and group that into
   passes. `ops` has one `PairMap` for each. `graphs` spells its formula in stock's Ops.
4. `lowering` makes it a nest of the tiled schedule. `evaluate` and `jax_forms` run it on arrays.
"""

"""Runs of ordinary nodes, whatever model they come from, as kernels of the loop compiler."""

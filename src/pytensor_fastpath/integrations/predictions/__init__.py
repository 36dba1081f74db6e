"""Runs a function for all posterior draws in a native loop: see docs/predictions.md."""

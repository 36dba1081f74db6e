"""Gaussian processes on one input, in linear time."""

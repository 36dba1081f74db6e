"""Finds matrix products however they are spelled, for every family that speeds one up."""

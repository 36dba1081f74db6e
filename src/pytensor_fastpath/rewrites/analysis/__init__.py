"""Finds a matrix product in any spelling, and describes the structure of its matrix."""

"""Maths functions. `table` lists them; the other modules hold their vector forms."""

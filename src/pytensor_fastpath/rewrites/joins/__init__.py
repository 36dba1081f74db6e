"""Masks of equal keys, as joins: time and memory follow the keys and their matches."""

"""Rewrites of random draws that keep their laws: see rewrites/draws.md."""

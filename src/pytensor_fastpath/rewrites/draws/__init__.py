"""Random draws: see rewrites/draws.md."""

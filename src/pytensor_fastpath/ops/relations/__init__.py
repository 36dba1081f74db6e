"""Products with `a[:, None] == b` or `a[:, None] >= b`, for keys of any lengths."""

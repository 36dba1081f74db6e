"""Products with one-hot, sparse and boolean matrices."""

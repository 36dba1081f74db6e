"""Translates PyTensor's graphs into the tensor IR, and makes programs of them."""

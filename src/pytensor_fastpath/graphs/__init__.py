"""Reads and rebuilds PyTensor's graphs, for the rules and the compiler alike."""

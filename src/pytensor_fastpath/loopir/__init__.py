"""The loop compiler: from a formula over any axes to a kernel. It knows nothing of graphs."""

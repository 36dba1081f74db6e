"""Gather and scatter-add by integer labels."""

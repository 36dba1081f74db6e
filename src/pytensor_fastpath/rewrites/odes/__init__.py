"""PyMC's differential equations, integrated without a call of Python."""

"""Cholesky factors of covariance matrices, as in Gaussian processes, and their gradients."""

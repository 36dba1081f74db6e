"""Scans whose steps are independent run vectorised, and sums over steps store none."""

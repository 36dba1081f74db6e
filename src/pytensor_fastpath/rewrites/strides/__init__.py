"""Matrix products whose operands have strides that BLAS cannot read."""

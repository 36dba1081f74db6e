"""Running sums, their gradients, and the matrix products that amount to them."""

"""Running sums, their gradients, and the matrices that hide them."""

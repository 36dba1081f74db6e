"""What all rules are made of: their outcomes, their context, and the passes that run them."""

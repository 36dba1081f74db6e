"""What all rules are made of: outcomes, passes, and queries and walks of a graph."""

"""A package for each family of rules, and the two that they all build on."""

"""Tools for people: they call the rewrites, and nothing calls them."""

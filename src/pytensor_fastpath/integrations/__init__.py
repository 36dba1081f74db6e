"""Integration with PyMC's and nutpie's sampling runs. `hooks` installs every patch to them."""

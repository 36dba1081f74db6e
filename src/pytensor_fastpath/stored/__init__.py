"""Opens the pickles of older releases."""

"""The tiled schedule: loops over rows, columns and an inner axis, of any lengths."""

"""Native programs: their versions, and the code that runs between a caller and a kernel."""

"""The capability matrix: every op, format and architecture on every backend, held to the NumPy definitions."""

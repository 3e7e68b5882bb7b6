"""`make report`: conformance and speed on every backend that has a device here, within a few minutes."""

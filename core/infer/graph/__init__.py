"""The IR of a forward, and the symbolic tensors that build it."""

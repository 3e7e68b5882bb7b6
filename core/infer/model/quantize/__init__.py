"""Encodes the weights of a model in another format, for a load or for a file."""

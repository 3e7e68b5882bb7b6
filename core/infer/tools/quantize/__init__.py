"""Writes a model as GGUF files in another weight format."""

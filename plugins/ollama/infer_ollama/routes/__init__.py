"""Ollama's HTTP API, as routes of `infer serve`."""

"""Writing weights in another format: to a GGUF file, or as a model loads."""

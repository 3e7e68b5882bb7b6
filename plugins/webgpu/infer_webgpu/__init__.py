"""The webgpu backend."""

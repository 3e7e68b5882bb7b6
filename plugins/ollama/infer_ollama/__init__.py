"""What someone who comes from Ollama needs: the models that it has downloaded, and its HTTP API."""

from __future__ import annotations

INFER_API = 2

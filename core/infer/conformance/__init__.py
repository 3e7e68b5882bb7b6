"""The capability matrix: every op, format and architecture on every backend, held to the NumPy definitions."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from infer.conformance.suite import Cell, Suite
    from infer.ops.cases import Case, Weights

__all__ = ["Case", "Cell", "Suite", "Weights"]

# Each is imported on first use, since loading a model imports this package, and the suite loads models.
_HOMES = {"Case": "cases", "Weights": "cases", "Cell": "suite", "Suite": "suite"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

"""The capability matrix: every op, format and architecture on every backend, held to the NumPy definitions."""

import importlib
from typing import TYPE_CHECKING, Any

from infer.ops.cases import Case, Weights

if TYPE_CHECKING:
    from infer.conformance.suite import Cell, Suite

__all__ = ["Case", "Cell", "Suite", "Weights"]


def __getattr__(name: str) -> Any:
    """The suite is imported on first use, since it loads models, and loading a model imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.suite"), name)

"""How a plugin rewrites a graph before its kernels are chosen."""

from __future__ import annotations

from typing import Protocol


class GraphPass(Protocol):
    @property
    def name(self) -> str: ...

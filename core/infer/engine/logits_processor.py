"""How a plugin changes the logits from which a reply's tokens are chosen."""

from __future__ import annotations

from typing import Protocol


class LogitsProcessor(Protocol):
    @property
    def name(self) -> str: ...

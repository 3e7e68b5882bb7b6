"""What one device has of a loaded model, as users see it."""

from __future__ import annotations

from dataclasses import dataclass

from infer.errors import format_bytes


@dataclass(frozen=True)
class Portion:
    """What one device has of a model. The bytes are for one sequence that fills the context."""

    backend: str
    device: str
    holds: str
    weight_bytes: int
    """Without those that the CPU reads in place."""
    cache_bytes: int
    scratch_bytes: int
    is_remote: bool = False
    """Whether the device's memory is not the host's."""

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.scratch_bytes

    def __str__(self) -> str:
        return f"{self.backend} has {self.holds} ({format_bytes(self.nbytes)})"

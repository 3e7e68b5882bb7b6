"""All that the report knows so far."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from benchmarks.devices.plan import Check, Device, Outcome, ranked

FIND_DEVICE = Check("device")


@dataclass
class Results:
    """The outcome of each check that has ended, by backend, and the checks that are planned."""

    planned: dict[str, list[Check]] = field(default_factory=dict)
    outcomes: dict[tuple[str, Check], Outcome] = field(default_factory=dict)
    running: dict[tuple[str, Check], float] = field(default_factory=dict)
    """The checks that have begun and not ended, each with the time at which it began."""
    warnings: dict[tuple[str, str], None] = field(default_factory=dict)
    """What infer has logged on each backend, such as that it dropped a kernel, in order and without repeats."""
    seconds: float = 0.0
    ending: str = ""
    """How the run ended, once it has."""

    @property
    def devices(self) -> list[Device]:
        found = (self.values(backend, FIND_DEVICE) for backend in self.planned)
        return ranked([Device(**values) for values in found if values])

    def values(self, backend: str, check: Check) -> dict[str, Any]:
        """Empty unless the check is done."""
        outcome = self.outcomes.get((backend, check))
        return outcome.values if outcome else {}

    def not_reached(self, backend: str) -> list[Check]:
        return [check for check in self.planned[backend] if (backend, check) not in self.outcomes]

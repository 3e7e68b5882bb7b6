"""A measured figure, and its target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.machine_code.sass import MachineCode


@dataclass(frozen=True)
class Figure:
    """One number that stands for a cause of slowness on a card."""

    name: str
    value: float
    target: float
    more_is_better: bool
    unit: str = ""
    details: Sequence[str] = ()
    """Lines that show where the number comes from."""

    @property
    def is_short(self) -> bool:
        return not (self.value >= self.target if self.more_is_better else self.value <= self.target)


def number(value: float) -> str:
    """Three significant digits, or all of a larger whole number's."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def resources(code: MachineCode) -> str:
    """What a kernel takes of a multiprocessor."""
    return (
        f"{code.name}: {code.threads} threads, {code.registers} registers, {code.stack_bytes} B spilled, "
        f"{code.shared_bytes / 1024:.1f} KiB shared, {code.resident} resident"
    )

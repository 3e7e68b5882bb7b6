"""Measurements that alternate, so that a machine's drift falls on every side alike, and their statistics."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


def alternate(rounds: int, *sides: Callable[[], T]) -> list[list[T]]:
    """Each side's results. The order is reversed every round, so that no side always goes first."""
    results: list[list[T]] = [[] for _ in sides]
    order = list(zip(sides, results, strict=True))
    for _ in range(rounds):
        for side, taken in order:
            taken.append(side())
        order.reverse()
    return results


@dataclass(frozen=True)
class Spread:
    """A measurement over several rounds: its median, its range and its samples."""

    median: float
    low: float
    high: float
    samples: tuple[float, ...]

    @classmethod
    def of(cls, values: Iterable[float]) -> Spread:
        samples = tuple(values)
        return cls(statistics.median(samples), min(samples), max(samples), samples)

    def __truediv__(self, other: Spread) -> Spread:
        """The ratios within each round, in which a slow spell of the machine cancels."""
        return Spread.of(a / b for a, b in zip(self.samples, other.samples, strict=True))

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"

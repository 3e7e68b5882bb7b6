"""Shares out a number of bytes among matrices, so that the sum of their losses is least."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from infer.formats import Format


@dataclass(frozen=True)
class Option:
    """One format for one matrix."""

    format: Format
    nbytes: int
    loss: float


def allocate(options: Mapping[str, Sequence[Option]], budget: int) -> dict[str, Option]:
    """Start each matrix at its smallest option, and keep taking the step up that gains most for each byte, and fits."""
    chosen = {name: min(each, key=lambda option: (option.nbytes, option.loss)) for name, each in options.items()}
    spare = budget - sum(option.nbytes for option in chosen.values())
    steps: list[tuple[float, str, int]] = []

    def offer_step(name: str) -> None:
        now = chosen[name]
        slopes = [
            ((option.loss - now.loss) / (option.nbytes - now.nbytes), name, index)
            for index, option in enumerate(options[name])
            if 0 < option.nbytes - now.nbytes <= spare and option.loss < now.loss
        ]
        if slopes:
            heapq.heappush(steps, min(slopes))

    for name in options:
        offer_step(name)
    while steps:
        _, name, index = heapq.heappop(steps)
        option = options[name][index]
        if option.nbytes - chosen[name].nbytes <= spare:
            spare -= option.nbytes - chosen[name].nbytes
            chosen[name] = option
        offer_step(name)
    return chosen

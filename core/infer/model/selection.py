"""Which layers, tokens or dimensions are meant."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from infer.errors import UsageError

Selection = int | slice | str | Iterable[int] | None
"""As text: `0,-1`, `2:6` as in Python, or `2-5` with both ends."""


def selected(what: str, selection: Selection, count: int) -> NDArray[np.intp]:
    """Indices below `count`, in the order given. None selects them all."""
    indices: list[int] = []
    for part in _parts(what, selection):
        if isinstance(part, slice):
            indices += range(count)[part]
        elif -count <= part < count:
            indices.append(part % count)
        else:
            raise UsageError(f"{what} has {part}, and there are only 0 to {count - 1}.")
    if not indices:
        raise UsageError(f"{what} is {selection!r}, which selects none of 0 to {count - 1}.")
    return np.array(indices, np.intp)


def _parts(what: str, selection: Selection) -> list[int | slice]:
    try:
        if selection is None or isinstance(selection, slice):
            parts: list[int | slice] = [selection or slice(None)]
        elif isinstance(selection, str):
            parts = [_parse(part.strip()) for part in selection.split(",")]
        else:
            parts = [*map(_index, selection if isinstance(selection, Iterable) else [selection])]
        for part in parts:
            if isinstance(part, slice):
                part.indices(0)  # It refuses a step of 0, and bounds that are no integers.
        return parts
    except (TypeError, ValueError):
        raise UsageError(f"{what} cannot be {selection!r:.80}: it should be like 3, 0,-1, 2:6 or 2-5.") from None


def _index(value: int) -> int:
    if isinstance(value, bool):  # It may be meant as a mask.
        raise TypeError
    return operator.index(value)


def _parse(text: str) -> int | slice:
    ends = re.fullmatch(r"(\d+)-(\d+)", text)
    if ends:
        return slice(int(ends[1]), int(ends[2]) + 1)
    return slice(*(int(bound) if bound else None for bound in text.split(":"))) if ":" in text else int(text)

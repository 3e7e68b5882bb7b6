"""Where the tokens of images go in a prompt, and what coordinates every token then has. This is policy only."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from infer.architecture import PreparedImage, Vision
from infer.errors import UsageError


def marked_up(text: str, vision: Vision, markups: Sequence[str]) -> str:
    """A raw prompt with each image's own markup where it says that an image goes, or else at its start."""
    pieces = text.split(vision.markup)
    if len(pieces) == len(markups) + 1 and not any(vision.placeholder in piece for piece in pieces):
        return "".join(piece + markup for piece, markup in zip(pieces, [*markups, ""], strict=True))
    if vision.placeholder in text:  # It spells out its placeholders, which `place` will count.
        return text
    if len(pieces) > 1:
        raise UsageError(
            f"the prompt has {len(pieces) - 1} places for images ({vision.markup}), and there are {len(markups)} "
            "images. Give each image one place."
        )
    return "".join(markups) + text


def expand(ids: Sequence[int], placeholder: int, pictures: Sequence[PreparedImage]) -> list[int]:
    """Repeat each placeholder for every token of its picture, unless that has been done."""
    if ids.count(placeholder) != len(pictures):
        return list(ids)
    sizes = (len(picture.tokens) for picture in pictures)
    return [token for token in ids for _ in range(next(sizes) if token == placeholder else 1)]


def place(
    ids: Sequence[int], placeholder: int, pictures: Sequence[PreparedImage]
) -> tuple[list[range], NDArray[np.int32]]:
    """The positions of each picture, and every token's coordinates. Text goes on from the largest so far."""
    sizes = [len(picture.tokens) for picture in pictures]
    spots = np.flatnonzero(np.equal(ids, placeholder))
    runs = np.split(spots, np.cumsum(sizes)[:-1])
    if len(spots) != sum(sizes) or any(run[-1] - run[0] >= len(run) for run in runs):
        raise UsageError(
            f"the prompt has {len(spots)} placeholders for images (token {placeholder}), and its images need runs of "
            f"{', '.join(map(str, sizes))}. Give each image its place; image_tokens bounds its size."
        )
    coordinates = np.arange(len(ids), dtype=np.int32)[:, None].repeat(3, axis=1)
    for run, picture in zip(runs, pictures, strict=True):
        coordinates[run] = coordinates[run[0]] + picture.tokens
        coordinates[run[-1] + 1 :] += picture.tokens.max() + 1 - len(run)
    return [range(run[0], run[-1] + 1) for run in runs], coordinates

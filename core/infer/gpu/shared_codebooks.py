"""Copies codebooks into workgroup memory. Scattered reads cost less there: a cache serves a few lines at a time."""

from __future__ import annotations

from collections.abc import Iterable

from infer.gpu.layout import FloatRows, PackedRows
from infer.lang import Array, Element, Kernel, lookup, minimum

_WEIGHTS_PER_WORD = 32
"""A copy is worth making if the workgroup reads so many weights for each of its words."""


def share_codebooks(k: Kernel, matrices: Iterable[PackedRows | FloatRows], weights: int, nbytes: int) -> bool:
    """Have the matrices read copies of their codebooks, as far as those are worth making and fit into `nbytes`.

    The workgroup reads so many `weights`. If this returns True, a barrier must come before the first read of levels.
    """
    copies: dict[tuple[int, ...], Array] = {}
    for matrix in matrices:
        if not isinstance(matrix, PackedRows) or not matrix.codebook:
            continue
        length = -(-len(matrix.codebook) // k.workgroup) * k.workgroup
        if matrix.codebook not in copies and 4 * length <= nbytes and length * _WEIGHTS_PER_WORD <= weights:
            copies[matrix.codebook] = _copy(k, matrix.codebook, length)
            nbytes -= 4 * length
        if matrix.codebook in copies:
            matrix.look_up_in(copies[matrix.codebook])
    return bool(copies)


def _copy(k: Kernel, codebook: tuple[int, ...], length: int) -> Array:
    """All loads come before the first store, so that they wait for memory together."""
    copy = k.shared(length, Element.I32)
    places = [k.local + first for first in range(0, length, k.workgroup)]
    words = [lookup(codebook, minimum(at, len(codebook) - 1) if length > len(codebook) else at) for at in places]
    for at, word in zip(places, words, strict=True):
        copy[at] = word
    return copy

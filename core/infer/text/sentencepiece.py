"""Reads the few fields that are needed of a SentencePiece model, which is a protocol buffer."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3  # Fields of the model.
_TEXT, _SCORE = 1, 2  # Of a piece.
_MODEL_TYPE = 3  # Of the trainer.
_CHARSMAP, _ADD_DUMMY_PREFIX = 2, 3  # Of the normalizer.
_UNIGRAM = 1

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
"""The bytes of a value, for the other wire types."""


@dataclass(frozen=True)
class UnigramModel:
    """The pieces of a Unigram model with their log-probabilities, and how it prepares a text."""

    pieces: list[tuple[str, float]]
    charsmap: bytes
    adds_space: bool


def parse_unigram(data: bytes) -> UnigramModel:
    """Raises `ValueError` if the data is anything else."""
    pieces = []
    settings: dict[int, dict[int, Any]] = {_TRAINER: {}, _NORMALIZER: {}}
    try:
        for number, value in _fields(data):
            if number == _PIECES:
                piece = dict(_fields(value))
                pieces.append((piece[_TEXT].decode(), struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0]))
            elif number in settings:
                settings[number] |= dict(_fields(value))
    except (AttributeError, IndexError, KeyError, TypeError, struct.error):
        raise ValueError("it is not a whole SentencePiece model") from None
    normalizer = settings[_NORMALIZER]
    if not (pieces and normalizer):
        raise ValueError("it is not a whole SentencePiece model")
    if settings[_TRAINER].get(_MODEL_TYPE, _UNIGRAM) != _UNIGRAM:
        raise ValueError("it is not a Unigram model, and other kinds are read only from tokenizer.json")
    return UnigramModel(pieces, normalizer.get(_CHARSMAP, b""), bool(normalizer.get(_ADD_DUMMY_PREFIX, True)))


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its value as an integer or as bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            value, at = _varint(message, at)
            yield number, value
            continue
        size, at = _varint(message, at) if wire_type == _LENGTH_DELIMITED else (_FIXED_SIZES[wire_type], at)
        if at + size > len(message):
            raise IndexError(at + size)
        yield number, message[at : at + size]
        at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """A number of up to ten bytes, and the position after it."""
    value = 0
    for count in range(10):
        byte = message[at + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise IndexError(at)

"""Encodes a short text without loading the whole vocabulary, which takes a second if it is large.

BPE only ever makes tokens that are pieces of the text that it is given. So the library gives the same ids with an
*excerpt* of the definition: the same stages, those tokens alone, and the merges among them in their own order.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from infer.text.definition import Definition, stages_of
from infer.text.library import BYTE_OF, AddedToken, LibraryTokenizer, Piece, byte_level_bytes
from infer.text.token_tables import ADDED, ADDED_FLAGS, IN_MODEL, TokenTables

_SPACES = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
_SENTENCEPIECE = [_SPACES, {"type": "ByteFallback"}, {"type": "Fuse"}]
_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def has_usual_decoder(definition: Definition) -> bool:
    """Whether a token's bytes are known without an excerpt, which would be too slow for each token of a reply."""
    decoders = list(stages_of(definition, "decoder"))
    return _has_byte_level(decoders) or decoders in (_SENTENCEPIECE, [*_SENTENCEPIECE, _FIRST_SPACE])


def _has_byte_level(stages: Iterable[Definition]) -> bool:
    return any(stage.get("type") == "ByteLevel" for stage in stages)


def outline_of(definition: Definition) -> Definition:
    """A definition without its tokens and merges, and without the post-processor, which names ids."""
    model = definition["model"] | {"vocab": {}, "merges": []}
    return definition | {"added_tokens": [], "post_processor": None, "model": model}


class ExcerptTokenizer:
    """Answers as the `LibraryTokenizer` of the whole definition does, if that has a usual decoder."""

    def __init__(self, source: Path, outline: Definition, tables: TokenTables) -> None:
        self._source = source
        self._outline = outline
        self._tables = tables
        self._decoders = list(stages_of(outline, "decoder"))
        self._is_added = (tables.flags & ADDED) != 0
        ids = np.flatnonzero(self._is_added)
        is_special = (tables.flags[ids] & 1 << ADDED_FLAGS.index("special")) != 0
        self.added = dict(zip(ids.tolist(), map(AddedToken, tables.names(ids), is_special.tolist()), strict=True))
        self.size = len(tables.flags)
        has_normalized = (tables.flags[ids] & 1 << ADDED_FLAGS.index("normalized")).any()
        self._renames_tokens = bool(outline.get("normalizer") and has_normalized)
        """Whether the library may know an added token by its normalised name."""

    def check(self) -> None:
        """Have the library load the stages and the added tokens, so that it refuses what it would in the whole."""
        self._excerpt(self._is_added)

    def encode(self, text: str, *, parse_special: bool = True) -> list[int]:
        if not text:
            return []
        added = self._tables.found_in(text.encode())
        added[self._tables.always] = True
        added &= self._is_added
        pieces = self._pieces_of(self._model_input(text, added, parse_special))
        library, ids = self._excerpt(added | pieces)
        return list(ids[library.encode(text, parse_special=parse_special)].tolist())

    def id_of(self, name: str) -> int | None:
        found = self._tables.found_in(name.encode())
        if self._renames_tokens:
            library, ids = self._excerpt(found)
            number = library.id_of(name)
            return None if number is None else int(ids[number])
        ids = np.flatnonzero(found)
        return dict(zip(self._tables.names(ids), ids.tolist(), strict=True)).get(name)

    def piece(self, id: int) -> Piece:
        if id >= self.size or not self._tables.flags[id]:
            return Piece(b"", b"")
        (name,) = self._tables.names([id])
        if not (self._renames_tokens and id in self.added):
            if _has_byte_level(self._decoders):
                data = name.encode() if id in self.added else byte_level_bytes(name)
                return Piece(data, data)
            if not name.startswith("<0x"):
                data = name.replace("▁", " ").encode()
                return Piece(data.removeprefix(b" ") if _FIRST_SPACE in self._decoders else data, data)
        chosen = np.zeros(self.size, np.bool_)
        chosen[id] = True
        library, ids = self._excerpt(chosen)
        return library.piece(int(np.searchsorted(ids, id)))

    def _pieces_of(self, text: str) -> NDArray[np.bool_]:
        """The tokens that BPE could make of a text. It may drop a character that it lacks, and merge across the gap."""
        tables = self._tables
        found = tables.found_in(text.encode())
        ids = np.flatnonzero(found)
        lacking = set(text).difference(tables.names(ids[(tables.flags[ids] & IN_MODEL) != 0]))
        if lacking:
            found |= tables.found_in(text.translate(dict.fromkeys(map(ord, lacking))).encode())
        return found

    def _model_input(self, text: str, added: NDArray[np.bool_], parse_special: bool) -> str:
        """What the stages make of a text, as the library spells it out with a model of single bytes."""
        stages = (*stages_of(self._outline, "normalizer"), *stages_of(self._outline, "pre_tokenizer"))
        alphabet = {letter: letter.encode() for letter in BYTE_OF} if _has_byte_level(stages) else {}
        alphabet |= {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
        vocab = {name: id for id, name in enumerate(alphabet)}
        added_ids = np.flatnonzero(added)
        for name in self._tables.names(added_ids):
            vocab.setdefault(name, len(vocab))
        model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
        spelling = [alphabet.get(name, name.encode()) for name in vocab]
        ids = self._load(model, added_ids, vocab).encode(text, parse_special=parse_special)
        return b"".join(map(spelling.__getitem__, ids)).decode()

    def _excerpt(self, chosen: NDArray[np.bool_]) -> tuple[LibraryTokenizer, NDArray[np.intp]]:
        """The library with only some tokens, which it numbers from 0, and the real id of each."""
        tables = self._tables
        chosen = chosen.copy()
        chosen[tables.always] = True
        ids = np.flatnonzero(chosen)
        names = tables.names(ids)
        numbers = {name: number for number, name in enumerate(names)}
        vocab = {names[number]: number for number in np.flatnonzero(tables.flags[ids] & IN_MODEL).tolist()}
        pairs = np.searchsorted(ids, tables.merges_among(chosen)).tolist()
        merges = [(names[left], names[right]) for left, right in pairs]
        model = self._outline["model"] | {"vocab": vocab, "merges": merges}
        return self._load(model, ids[self._is_added[ids]], numbers), ids

    def _load(self, model: Definition, added_ids: NDArray[np.intp], numbers: dict[str, int]) -> LibraryTokenizer:
        added = []
        for name, bits in zip(self._tables.names(added_ids), self._tables.flags[added_ids].tolist(), strict=True):
            flags = {flag: bool(bits >> bit & 1) for bit, flag in enumerate(ADDED_FLAGS)}
            added.append({"id": numbers[name], "content": name, **flags})
        return LibraryTokenizer(self._source, json.dumps(self._outline | {"added_tokens": added, "model": model}))

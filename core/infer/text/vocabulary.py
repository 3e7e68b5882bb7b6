"""A `tokenizer.json` definition at work in the `tokenizers` library, whose two APIs meet here and nowhere else."""

from __future__ import annotations

import ctypes
import functools
import json
import operator
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from infer.cache import cached_file, fingerprint
from infer.checkpoints.files import damaged
from infer.errors import InferError, UsageError
from infer.forking import ForkSafeLock
from infer.text.definition import MAX_TOKENS, Definition, check_definition

# Byte-level BPE writes a printable byte as the character of that code, and the other bytes in order from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)), start=0x100)
}


class Piece(NamedTuple):
    """A token's bytes as the first of a text and after others. They differ where a leading space is implied."""

    opening: bytes
    continuing: bytes


def cached_definition(
    source: Path, inputs: Iterable[str | bytes | memoryview], define: Callable[[], Definition]
) -> Path:
    """A file with what `define` returns, which may depend only on `inputs` and on the code of this package."""
    code = (module.read_bytes() for module in sorted(Path(__file__).parent.glob("*.py")))

    def write(path: Path) -> None:
        definition = define()
        check_definition(definition)
        path.write_text(json.dumps(definition, ensure_ascii=False, separators=(",", ":")), encoding="utf-8")

    try:
        return cached_file("tokenizers", fingerprint(*code, *inputs) + ".json", write)
    except KeyError as error:
        raise damaged(source, f"its tokenizer is malformed (a key {error} is missing)") from error
    except (ArithmeticError, AttributeError, IndexError, RecursionError, TypeError, ValueError) as error:
        raise damaged(source, f"its tokenizer is malformed ({error})") from error


class Vocabulary:
    """Turns text into ids, and each id into bytes. `rows` is the height of the embedding table, which may be padded."""

    def __init__(self, source: Path, definition: Path, rows: int) -> None:
        import tokenizers

        self.source = source
        _release_free_memory()
        try:
            library: Any = tokenizers.Tokenizer.from_file(str(definition))
            decoder = library.decoder.__getstate__().decode() if library.decoder is not None else ""
            self._is_compiled = hasattr(library, "compile")  # From version 1.0 on.
            library = library.compile() if self._is_compiled else library
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # The library has no class of its own for errors, and a panic is no `Exception`.
            raise damaged(source, f"its tokenizer cannot be loaded ({error})") from error
        _release_free_memory()
        suffixed = re.search(r'"(BPEDecoder|CTC)"', decoder)
        if suffixed:
            raise InferError(
                f"the tokenizer of {source} has a {suffixed[1]} decoder, which cannot stream. Use another."
            )

        added = library.added_tokens if self._is_compiled else library.get_added_tokens_decoder()
        self.added_ids = frozenset[int](added)
        self.special_ids = frozenset[int](id for id, token in added.items() if token.special)
        self.special_names = [str(added[id].content) for id in self.special_ids]
        self.plain_added_names = [str(added[id].content) for id in self.added_ids - self.special_ids]
        self.size: int = max(rows, library.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        if self.size > MAX_TOKENS:
            raise damaged(source, f"its vocabulary has {self.size:,} tokens, and the limit is {MAX_TOKENS:,}")
        self.piece = functools.cache(
            functools.partial(_byte_level_piece, library, self.added_ids)
            if '"ByteLevel"' in decoder
            else functools.partial(_decoded_piece, library)
        )
        self._library = library
        self._lock = ForkSafeLock()

    def encode(self, text: str, *, parse_special: bool = True, post_process: bool = False) -> list[int]:
        if not isinstance(text, str):
            raise UsageError(f"only text can be encoded, not {type(text).__name__}. Pass a str.")
        surrogate = re.search("[\ud800-\udfff]", text)
        if surrogate:
            raise UsageError(
                f"the text is not valid Unicode: character {surrogate.start()} is the lone surrogate "
                f"U+{ord(surrogate[0]):04X}. Check the encoding that it was read with."
            )
        try:
            if self._is_compiled:
                encoding = self._library.encode(
                    text, add_special_tokens=post_process, encode_special_tokens=not parse_special
                )
            else:
                with self._lock:
                    self._library.encode_special_tokens = not parse_special
                    encoding = self._library.encode(text, add_special_tokens=post_process)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            raise InferError(
                f"the tokenizer of {self.source} cannot encode this text: {error}. Keep to words that it knows."
            ) from error
        return list(encoding.ids)

    def encode_literal(self, text: str, *, is_first: bool) -> list[int]:
        """Encodes with no control tokens. Only the first text gets the space that some tokenizers imply."""
        if not is_first and self._marks_start:
            return self.encode_inside(text)
        return self.encode(text, parse_special=False)

    def encode_inside(self, text: str) -> list[int]:
        """Encodes as in the middle of a text, with no implied space: after a line end, unless the two would merge."""
        for lead in ("\n", "\0"):
            before = self.encode(lead)
            ids = self.encode(lead + text, parse_special=False)
            if ids[: len(before)] == before:
                return ids[len(before) :]
        return self.encode(text, parse_special=False)

    def all_bytes(self) -> list[bytes]:
        """What each id adds to a text. It goes past the cache, which would keep them all."""
        return [self.piece.__wrapped__(id).continuing for id in range(self.size)]

    def checked(self, id: int) -> int:
        """The id as a plain int, if the model has such a token."""
        try:
            token = operator.index(id)
        except TypeError:
            token = -1
        if 0 <= token < self.size and not isinstance(id, bool):
            return token
        raise UsageError(f"{id!r} is not a token id of this model. Use integers from 0 to {self.size - 1}.")

    def id_of(self, name: str) -> int | None:
        id: int | None = self._library.token_to_id(name)
        return id

    @functools.cached_property
    def _marks_start(self) -> bool:
        return any(self.encode(name + "a")[1:] != self.encode("a") for name in self.special_names[:1])


def _byte_level_piece(library: Any, added_ids: frozenset[int], id: int) -> Piece:
    name = library.id_to_token(id) or ""
    is_literal = id in added_ids or not all(letter in _BYTE_OF for letter in name)
    data = name.encode() if is_literal else bytes(_BYTE_OF[letter] for letter in name)
    return Piece(data, data)


def _decoded_piece(library: Any, id: int) -> Piece:
    """Decoding a token once and then twice shows how the decoder treats it at the start and after another."""
    once, twice = (library.decode([id] * count, skip_special_tokens=False) for count in (1, 2))
    byte = re.fullmatch("<0x([0-9A-Fa-f]{2})>", library.id_to_token(id)) if once == "\ufffd" else None
    if byte:
        return Piece(bytes.fromhex(byte[1]), bytes.fromhex(byte[1]))
    return Piece(once.encode(), twice[len(once) :].encode())


def _release_free_memory() -> None:
    """Loading frees about half of the memory that it takes, which glibc keeps resident unless told otherwise."""
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "malloc_trim"):
        ctypes.CDLL(None).malloc_trim(0)

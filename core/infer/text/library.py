"""A `tokenizer.json` definition at work in the `tokenizers` library, whose two APIs meet here and nowhere else."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from infer.checkpoints.files import damaged
from infer.errors import InferError
from infer.forking import ForkSafeLock

# Byte-level BPE writes a printable byte as the character of that code, and the other bytes in order from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)), start=0x100)
}


class Piece(NamedTuple):
    """A token's bytes as the first of a text and after others. They differ where a leading space is implied."""

    opening: bytes
    continuing: bytes


class AddedToken(NamedTuple):
    """A token that is matched as a unit before the text is split. A special one is a control token."""

    content: str
    special: bool


def library_version() -> str:
    import tokenizers

    return str(tokenizers.__version__)


class LibraryTokenizer:
    """The library's tokenizer for a definition, which is JSON. Errors name the model's `source`."""

    def __init__(self, source: Path, definition: str) -> None:
        import tokenizers

        self._source = source
        try:
            library: Any = tokenizers.Tokenizer.from_str(definition)
            decoder = library.decoder.__getstate__().decode() if library.decoder is not None else ""
            self._is_compiled = hasattr(library, "compile")  # From version 1.0 on.
            library = library.compile() if self._is_compiled else library
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # The library has no class of its own for errors, and a panic is no `Exception`.
            raise damaged(source, f"its tokenizer cannot be loaded ({error})") from error
        suffixed = re.search(r'"(BPEDecoder|CTC)"', decoder)
        if suffixed:
            raise InferError(
                f"the tokenizer of {source} has a {suffixed[1]} decoder, which cannot stream. Use another."
            )
        added = library.added_tokens if self._is_compiled else library.get_added_tokens_decoder()
        self.added = {id: AddedToken(str(token.content), token.special) for id, token in added.items()}
        self.size: int = max(library.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        self._is_byte_level = '"ByteLevel"' in decoder
        self._library = library
        self._lock = ForkSafeLock()

    def encode(self, text: str, *, parse_special: bool = True, post_process: bool = False) -> list[int]:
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
                f"the tokenizer of {self._source} cannot encode this text: {error}. Keep to words that it knows."
            ) from error
        return list(encoding.ids)

    def id_of(self, name: str) -> int | None:
        id: int | None = self._library.token_to_id(name)
        return id

    def piece(self, id: int) -> Piece:
        name = self._library.id_to_token(id) or ""
        if self._is_byte_level:
            data = name.encode() if id in self.added else byte_level_bytes(name)
            return Piece(data, data)
        # Decoding a token once and then twice shows how the decoder treats it at the start and after another.
        once, twice = (self._library.decode([id] * count, skip_special_tokens=False) for count in (1, 2))
        byte = re.fullmatch("<0x([0-9A-Fa-f]{2})>", name) if once == "\ufffd" else None
        if byte:
            return Piece(bytes.fromhex(byte[1]), bytes.fromhex(byte[1]))
        return Piece(once.encode(), twice[len(once) :].encode())

    def frame(self) -> tuple[list[int], list[int]]:
        """What the post-processor puts before and after a text, as seen on the text of some ordinary token."""
        frame = self.encode("", post_process=True)
        if not frame:
            return [], []
        pieces: Iterable[bytes] = (self.piece(id).opening for id in range(self.size) if id not in self.added)
        text = next((piece.decode() for piece in pieces if piece.isalnum()), "")
        plain = self.encode(text)
        framed = self.encode(text, post_process=True)
        cut = max((at for at in range(len(frame) + 1) if framed[at : at + len(plain)] == plain), default=None)
        if cut is None:
            raise damaged(self._source, "its tokenizer's post_processor leaves out the text")
        return frame[:cut], frame[cut:]


def byte_level_bytes(name: str) -> bytes:
    """The bytes of a byte-level token. One with a character that stands for no byte is taken as it is."""
    return bytes(map(BYTE_OF.__getitem__, name)) if all(letter in BYTE_OF for letter in name) else name.encode()

"""A vocabulary as the cache keeps it: a header in JSON, and then arrays, of which the last is the whole definition."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from infer.cache import fingerprint
from infer.checkpoints.files import damaged
from infer.checkpoints.mapped import MappedFile
from infer.checkpoints.mapped_cache import add_entry, map_entry
from infer.text.definition import Definition, check_definition, stages_of
from infer.text.encoder_models import without_special_pieces
from infer.text.excerpts import ExcerptTokenizer, has_usual_decoder, outline_of
from infer.text.library import LibraryTokenizer, library_version
from infer.text.pairs import PairFrame, pair_frame_of
from infer.text.token_tables import TokenTables

_WORTH_MAPPING = 1 << 20
"""A smaller entry is copied, so that it holds no file open."""
_SWITCH_SECONDS = 0.0002


class StoredVocabulary:
    """The parts of a cache entry. They are views of its bytes, so `check` must follow any use of them."""

    def __init__(self, source: Path, data: bytes | MappedFile) -> None:
        self.source = source
        self._data = data
        offset = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:offset])
        arrays = []
        for dtype, count in header["arrays"]:
            offset += -offset % 8
            arrays.append(np.frombuffer(data, dtype, count, offset))
            offset += arrays[-1].nbytes
        self._definition = arrays.pop()
        self.excerpts = ExcerptTokenizer(source, header["outline"], TokenTables(*arrays)) if arrays else None
        """It is None for a kind of model that can only be loaded whole."""
        self.frame: tuple[list[int], list[int]] | None = header["frame"]
        """What the post-processor puts around a text. It is stored only beside tables."""
        self.pair_frame = PairFrame(*header["pair_frame"]) if header["pair_frame"] else None

    def whole(self) -> LibraryTokenizer:
        definition = str(self._definition.data, "utf-8", "replace")
        self.check()
        return LibraryTokenizer(self.source, definition)

    def check(self) -> None:
        if isinstance(self._data, MappedFile):
            self._data.check()


def cached_vocabulary(
    source: Path, inputs: Iterable[str | bytes | memoryview], define: Callable[[], Definition]
) -> StoredVocabulary:
    """What `define` returns, which may depend only on `inputs` and on the code of this package."""
    code = (module.read_bytes() for module in sorted(Path(__file__).parent.glob("*.py")))
    key = fingerprint(library_version(), *code, *inputs)
    mapped = map_entry("tokenizers", key)
    if mapped is not None:
        stored = StoredVocabulary(source, mapped if len(mapped) >= _WORTH_MAPPING else mapped[:])
        mapped.check()
        return stored
    try:
        with _yielding_often():
            data = _packed(source, define())
    except KeyError as error:
        raise damaged(source, f"its tokenizer is malformed (a key {error} is missing)") from error
    except (ArithmeticError, AttributeError, IndexError, RecursionError, TypeError, ValueError) as error:
        raise damaged(source, f"its tokenizer is malformed ({error})") from error
    stored = StoredVocabulary(source, data)
    if stored.excerpts:
        stored.excerpts.check()
    add_entry("tokenizers", key, np.frombuffer(data, np.uint8))
    return stored


@contextmanager
def _yielding_often() -> Iterator[None]:
    """Kernels compile meanwhile, and their threads would wait 5 ms for the GIL after each system call."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        yield
    finally:
        if usual > 2 * _SWITCH_SECONDS:  # If not, another thread may be here too, and will set it back.
            sys.setswitchinterval(usual)


def _packed(source: Path, definition: Definition) -> bytes:
    check_definition(definition)
    text = json.dumps(without_special_pieces(definition), ensure_ascii=False, separators=(",", ":"))
    tables = TokenTables.of(definition) if has_usual_decoder(definition) else None
    arrays = [*(tables or ()), np.frombuffer(text.encode(), np.uint8)]
    header: Definition = {"arrays": [(array.dtype.str, array.size) for array in arrays], "frame": None}
    header["pair_frame"] = pair_frame_of(definition)
    if tables:
        has_frame = any(stage.get("type") != "ByteLevel" for stage in stages_of(definition, "post_processor"))
        header["frame"] = LibraryTokenizer(source, text).frame() if has_frame else ([], [])
        header["outline"] = outline_of(definition)
    described = json.dumps(header).encode()
    parts = [len(described).to_bytes(8, "little"), described, *(array.tobytes() for array in arrays)]
    return b"".join(part + bytes(-len(part) % 8) for part in parts)

"""Keeps the bytecode of the source that Python's standard library generates while modules are imported.

`dataclasses` writes each class's methods as text and compiles that at every start, and `typing` compiles annotations
that are strings. No `.pyc` file holds the results, and they take a sixth of the time to the first token. Each piece is
looked up by its whole source, so none can be stale.
"""

from __future__ import annotations

import dataclasses
import marshal
import sys
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import MAGIC_NUMBER
from types import CodeType
from typing import Any

from infer.cache import fingerprint, read_entry, replace_entry

_SECTION = "bytecode"
_WORTH_SAVING = 100_000
"""Characters of source. A command that loads no model generates fewer, and leaves the cache alone."""
_MOST_PIECES = 8192
"""Past this many, those that the present command has not used are dropped."""

_Piece = tuple[str, str, str]
"""The arguments of `compile`: source, file name and mode."""


@contextmanager
def caching_generated_code() -> Iterator[None]:
    """Shadow the builtins through which the two modules compile. That is only for a process that is our own."""
    name = fingerprint(MAGIC_NUMBER, sys.version, str(sys.flags.optimize))
    stored = read_entry(_SECTION, name)
    known: dict[_Piece, bytes] = marshal.loads(stored) if stored else {}
    used: dict[_Piece, CodeType] = {}

    def cached_compile(source: Any, filename: str, mode: str, *more: Any, **options: Any) -> Any:
        if more or options or not isinstance(source, str):
            return compile(source, filename, mode, *more, **{"dont_inherit": True} | options)
        piece = source, filename, mode
        if piece not in used:
            used[piece] = marshal.loads(known[piece]) if piece in known else compile(*piece, dont_inherit=True)
        return used[piece]

    def cached_exec(source: Any, *namespaces: Any, **options: Any) -> None:
        exec(cached_compile(source, "<string>", "exec") if isinstance(source, str) else source, *namespaces, **options)

    vars(dataclasses)["exec"] = cached_exec
    vars(typing)["compile"] = cached_compile
    try:
        yield
    finally:
        del vars(dataclasses)["exec"]
        del vars(typing)["compile"]
    if used.keys() - known.keys() and sum(len(source) for source, _, _ in used) >= _WORTH_SAVING:
        kept = known if len(known) < _MOST_PIECES else {}
        replace_entry(_SECTION, name, marshal.dumps(kept | {piece: marshal.dumps(used[piece]) for piece in used}))

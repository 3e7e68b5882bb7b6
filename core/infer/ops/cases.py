"""How a plugin describes an op at a size for conformance to try."""

from __future__ import annotations

from dataclasses import dataclass

from infer.formats import Format
from infer.ops.base import Op
from infer.tensor import Rows, Slots, Vector


@dataclass(frozen=True)
class Weights:
    rows: int
    columns: int
    format: Format
    multiplied: bool = True
    """If not, the device may hold it in another layout."""


@dataclass(frozen=True)
class Cached:
    """Pages of keys or of values."""

    width: int
    head_dim: int
    kv_dtype: str | None = None
    """Default: each preset's."""


@dataclass(frozen=True)
class Case:
    name: str
    """The subject of its cell. Cases of one name share a cell."""
    op: Op
    inputs: tuple[Rows | Vector | Weights | Cached | Slots, ...]
    max_rows: tuple[int, ...] = (5,)
    """Buckets to try."""
    pages: int = 1
    """How far to fill the KV cache, if it has one."""

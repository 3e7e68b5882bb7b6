"""How a plugin describes an op at a size for conformance to try."""

from dataclasses import dataclass

from infer.formats import Format
from infer.ops.base import Op
from infer.tensor import Rows, Slots, Vector


@dataclass(frozen=True)
class Weights:
    """An input of a case that is a random matrix in a format."""

    rows: int
    columns: int
    format: Format
    multiplied: bool = True
    """If not, the device may hold it in another layout."""


@dataclass(frozen=True)
class Cached:
    """An input of a case that is a paged cache of keys or of values."""

    width: int
    head_dim: int
    kv_dtype: str | None = None
    """With None, the case runs with each preset's."""


@dataclass(frozen=True)
class Case:
    """An op with the sizes of its inputs, for which conformance holds each kernel to the definition."""

    name: str
    """The subject of its cell. Cases of one name share a cell."""
    op: Op
    inputs: tuple[Rows | Vector | Weights | Cached | Slots, ...]
    max_rows: tuple[int, ...] = (5,)
    """The buckets of row counts to try."""
    pages: int = 1
    """How far to fill the KV cache, if it has one."""

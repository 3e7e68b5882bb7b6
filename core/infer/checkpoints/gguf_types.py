"""Which format each type in a GGUF file means. A type may have several layouts, which only sizes tell apart."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from infer.checkpoints.files import damaged
from infer.checkpoints.gguf_header import DEFAULT_ALIGNMENT, Header, TensorEntry
from infer.errors import InferError

if TYPE_CHECKING:
    from infer.formats import Format


@dataclass(frozen=True)
class _Place:
    """A tensor, and the bytes from its start to the next one's or to the end of the file."""

    entry: TensorEntry
    span: int
    alignment: int
    is_last: bool

    def fits(self, format: Format) -> bool:
        size, row = format.size_of(self.entry.shape), (self.entry.shape or (1,))[-1]
        padded = -(-size // self.alignment) * self.alignment
        return row % format.weights == 0 and (self.span == padded or (self.is_last and size <= self.span < padded))


def formats_by_type(headers: Sequence[Header], formats: Sequence[Format]) -> dict[int, Format]:
    """For the types that the shards of one model use, and that some format reads."""
    found = {}
    for type_id in {entry.ggml_id for header in headers for entry in header.entries}:
        if rivals := [format for format in formats if format.ggml_id == type_id]:
            found[type_id] = rivals[0] if len(rivals) == 1 else _by_size(headers, type_id, rivals)
    return found


def _by_size(headers: Sequence[Header], type_id: int, rivals: Sequence[Format]) -> Format:
    places = [place for header in headers for place in _places(header) if place.entry.ggml_id == type_id]
    # A file that was cut short gives its last tensor a false span, so that one only breaks a tie.
    fitting = [format for format in rivals if all(place.fits(format) for place in places if not place.is_last)]
    if len(fitting) > 1:
        fitting = [format for format in fitting if all(place.fits(format) for place in places)]
    if not fitting:
        names = " nor ".join(format.name for format in rivals)
        raise damaged(headers[0].path, f"the sizes of its tensors of type {type_id} fit neither {names}")
    if len(fitting) > 1:
        raise InferError(
            f"the formats {' and '.join(format.name for format in fitting)} each claim the type {type_id} in "
            f"{headers[0].path}, and its sizes fit both. Uninstall one of their plugins, or use another file."
        )
    return fitting[0]


def _places(header: Header) -> Iterator[_Place]:
    entries = sorted(header.entries, key=lambda entry: entry.offset)
    ends = [*(entry.offset for entry in entries[1:]), len(header.data) - header.data_start]
    for entry, end in zip(entries, ends, strict=False):
        yield _Place(
            entry, end - entry.offset, header.metadata.get("general.alignment", DEFAULT_ALIGNMENT), entry is entries[-1]
        )

"""Which format each type in a GGUF file means. A type may have several layouts, which only sizes tell apart."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from infer.checkpoints.files import damaged
from infer.checkpoints.gguf_header import DEFAULT_ALIGNMENT, Header, TensorEntry
from infer.errors import InferError
from infer.formats import Format


@dataclass(frozen=True)
class _Extent:
    """A tensor, and the bytes from its start to the next one's or to the end of the file."""

    entry: TensorEntry
    span: int
    alignment: int
    is_last: bool

    def fits(self, format: Format) -> bool:
        size = format.size_of(self.entry.shape)
        padded = size + -size % self.alignment
        is_whole_blocks = (self.entry.shape or (1,))[-1] % format.weights == 0
        return is_whole_blocks and (self.span == padded or (self.is_last and size <= self.span < padded))


def formats_by_type(headers: Sequence[Header], formats: Sequence[Format]) -> dict[int, Format]:
    """The format of each ggml type that a model's shards use. A type that no format reads is left out."""
    found = {}
    for type_id in {entry.ggml_id for header in headers for entry in header.entries}:
        candidates = [format for format in formats if format.ggml_id == type_id]
        if candidates:
            found[type_id] = candidates[0] if len(candidates) == 1 else _by_size(headers, type_id, candidates)
    return found


def _by_size(headers: Sequence[Header], type_id: int, candidates: Sequence[Format]) -> Format:
    extents = [extent for header in headers for extent in _extents(header) if extent.entry.ggml_id == type_id]
    # A file that was cut short gives its last tensor a false span, so that one only breaks a tie.
    fitting = [format for format in candidates if all(each.fits(format) for each in extents if not each.is_last)]
    if len(fitting) > 1:
        fitting = [format for format in fitting if all(each.fits(format) for each in extents)]
    if not fitting:
        names = " nor ".join(format.name for format in candidates)
        raise damaged(headers[0].path, f"the sizes of its tensors of type {type_id} fit neither {names}")
    if len(fitting) > 1:
        raise InferError(
            f"the formats {' and '.join(format.name for format in fitting)} each claim the type {type_id} in "
            f"{headers[0].path}, and its sizes fit both. Uninstall one of their plugins, or use another file."
        )
    return fitting[0]


def _extents(header: Header) -> Iterator[_Extent]:
    alignment = header.metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    entries = sorted(header.entries, key=lambda entry: entry.offset)
    ends = [*(entry.offset for entry in entries[1:]), len(header.data) - header.data_start]
    for entry, end in zip(entries, ends, strict=False):
        yield _Extent(entry, end - entry.offset, alignment, is_last=entry is entries[-1])

"""A model on the hub as a checkpoint before its weights are downloaded, so that it can be refused in time."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints.adapters import HEADER_SAMPLE, IsAdapter, refuse_adapter_header
from infer.checkpoints.base import Checkpoint, StoredTensor
from infer.checkpoints.gguf import GGUFReader, formats_by_type, stored_tensor
from infer.checkpoints.gguf_header import Header, read_header
from infer.checkpoints.hub_cache import Snapshot
from infer.checkpoints.huggingface import HuggingFaceReader, read_modules
from infer.errors import InferError
from infer.formats import Format

_FIRST_READ_BYTES = 64 << 10
"""This is enough for the header of a later shard. A header with a large vocabulary has some megabytes."""
_MAX_CONSTANT_BYTES = 1 << 20
"""A tensor up to this size is fetched if a config is read partly from it, as from `rope_freqs.weight`."""


class _NeedsDownload(Exception):
    """The check needs bytes that cannot be fetched by themselves, so it is left until after the download."""


@dataclass(frozen=True, eq=False)
class _RemoteTensor(StoredTensor):
    """A tensor whose bytes are still on the hub."""

    read_range: Callable[[int, int], tuple[bytes, int] | None] = field(kw_only=True, repr=False)

    @property
    def data(self) -> NDArray[np.uint8]:
        is_small = 0 < self.nbytes <= _MAX_CONSTANT_BYTES
        reply = self.read_range(self.offset, self.offset + self.nbytes) if is_small else None
        if reply is None or len(reply[0]) != self.nbytes:
            raise _NeedsDownload
        return np.frombuffer(reply[0], np.uint8)


@dataclass(frozen=True)
class Preview:
    """Hands a checkpoint that is yet to be downloaded to `check`, which raises if the model could not be run."""

    formats: Sequence[Format]
    check: Callable[[Checkpoint], object]

    def check_folder(self, snapshot: Snapshot) -> None:
        """Check a Hugging Face folder whose settings are already in the cache. The checkpoint has no tensors."""
        checkpoint = HuggingFaceReader().describe(snapshot.folder)
        metadata = {**checkpoint.metadata, "modules": read_modules(snapshot.folder)}
        try:
            self.check(replace(checkpoint, metadata=metadata))
        except InferError as error:
            raise InferError(str(error).replace(str(snapshot.folder), snapshot.repo)) from error

    def check_spare_files(self, snapshot: Snapshot, files: Sequence[str]) -> None:
        """Refuse an adapter among the safetensors files that will not be downloaded."""
        for file in files:
            if reply := snapshot.read_range(file, 0, HEADER_SAMPLE):
                refuse_adapter_header(snapshot.repo, file, reply[0])

    def check_gguf(self, snapshot: Snapshot, shards: Sequence[str]) -> None:
        """Check a GGUF model by fetching only its headers. The checkpoint has all its tensors, but not their bytes."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            try:
                self.check(self._read_gguf(snapshot, shards, Path(scratch)))
            except _NeedsDownload:
                return
            except IsAdapter:
                raise IsAdapter.of(f"{snapshot.repo}/{shards[0]}") from None
            except InferError as error:
                raise InferError(str(error).replace(scratch, snapshot.repo)) from error

    def _read_gguf(self, snapshot: Snapshot, shards: Sequence[str], scratch: Path) -> Checkpoint:
        headers = [_fetch_header(snapshot, shard, scratch) for shard in shards]
        described = GGUFReader().describe(headers[0].path)
        formats = formats_by_type(headers, self.formats)
        tensors = {}
        for shard, header in zip(shards, headers, strict=True):
            read_range = partial(snapshot.read_range, shard)
            for entry in header.entries:
                stored = stored_tensor(header, entry, formats)
                tensors[entry.name] = _RemoteTensor(
                    entry.name, entry.shape, stored.format, b"", stored.offset, read_range=read_range
                )
        return replace(described, tensors=tensors)


def _fetch_header(snapshot: Snapshot, file: str, scratch: Path) -> Header:
    """A header does not state its length, so ever more of the file is fetched until it is all there."""
    length = _FIRST_READ_BYTES
    while True:
        reply = snapshot.read_range(file, 0, length)
        if reply is None:
            raise _NeedsDownload
        start, size = reply
        path = scratch / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(start)
        try:
            # A type with several layouts is told by the sizes, so the header's data must have the file's length.
            return replace(read_header(path), data=cast(Any, range(size)))
        except InferError as error:
            if len(start) < length or f"{path} is incomplete" not in str(error):
                raise
        length *= 4

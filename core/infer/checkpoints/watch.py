"""Watches the tensors that a running model still reads from their files."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints.base import StoredTensor
from infer.checkpoints.mapped import FileChanged, MappedFile

MOST_SUMMED_BYTES = 1 << 30
"""With more bytes in place than this, checksums would slow down loading, and only the files' times are watched."""
_RUN_BYTES = 4096
_PIECE_BYTES = 8 << 20


class FileWatch:
    """Notices a change to a model's files, for one `fstat` each. Checksums excuse a file that was only touched."""

    def __init__(self, tensors: Iterable[StoredTensor]) -> None:
        by_file = defaultdict[MappedFile, list[StoredTensor]](list)
        for origin in dict.fromkeys(origin for tensor in tensors for origin in tensor.origins):
            if isinstance(origin.source, MappedFile):
                by_file[origin.source].append(origin)
        nbytes = sum(tensor.nbytes for group in by_file.values() for tensor in group)
        self._files: Sequence[MappedFile | _SummedFile] = list(by_file)
        if nbytes <= MOST_SUMMED_BYTES:
            self._files = [_SummedFile(file, group) for file, group in by_file.items()]

    def check(self) -> None:
        """Raise `FileChanged` unless the tensors are as they were."""
        for file in self._files:
            file.check()


class _SummedFile:
    """A file, with a checksum of some of its tensors."""

    def __init__(self, file: MappedFile, tensors: Sequence[StoredTensor]) -> None:
        self._file = file
        self._tensors = tensors
        self._verified = _times(file.status())
        self._checksum = _checksum(tensors)

    def check(self) -> None:
        status = self._file.status()
        if _times(status) == self._verified:
            return
        # A write sets the times before it copies its bytes, so it may not have reached the tensors yet.
        # Unlike `touch`, it leaves the time of access behind.
        was_written = status.st_atime_ns < status.st_mtime_ns == status.st_ctime_ns != self._verified[0]
        if was_written or _checksum(self._tensors) != self._checksum:
            raise FileChanged(self._file.path)
        self._verified = _times(status)


def run_sums(data: NDArray[np.uint8]) -> bytes:
    """The sums of short runs of words, and the bytes left over. They show damage, and cost only a read of memory."""
    aligned = len(data) - len(data) % _RUN_BYTES
    sums: NDArray[np.uint64] = data[:aligned].view(np.uint64).reshape(-1, _RUN_BYTES // 8).sum(axis=1)
    return sums.tobytes() + data[aligned:].tobytes()


def _times(status: os.stat_result) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_ctime_ns


def _checksum(tensors: Iterable[StoredTensor]) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        for start in range(0, tensor.nbytes, _PIECE_BYTES):
            piece = tensor.data[start : start + _PIECE_BYTES]
            digest.update(run_sums(piece))
            tensor.evict(start, start + len(piece))
    return digest.digest()

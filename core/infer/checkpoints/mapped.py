"""A mapped file that can tell whether it still holds what it did when it was opened."""

from __future__ import annotations

import hashlib
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Self

from infer.checkpoints.base import StoredTensor
from infer.checkpoints.bus_errors import GuardedMapping
from infer.errors import InferError

_SAMPLES = 16
_SAMPLE_BYTES = 64 << 10


class FileChanged(InferError):
    """A mapped file was written to, cut short or lost, so nothing that was read from it can be trusted."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} changed, or became unreadable, while it was in use. Load the model again. "
            "To replace a file that is in use, write a new one and rename it over the old."
        )
        self.path = path

    def __reduce__(self) -> tuple[type[Self], tuple[Path]]:
        return type(self), (self.path,)


class MappedFile(GuardedMapping):
    """A mapping that follows its file through renames. Whoever reads it calls `check` afterwards."""

    path: Path
    version: str
    """A text that differs between files, and changes with a file's content."""
    _descriptor: int
    _close_descriptor: weakref.finalize[[int], MappedFile]
    _opened: os.stat_result
    _sample: bytes

    @classmethod
    def of(cls, file: BinaryIO, path: Path) -> MappedFile:
        status = os.fstat(file.fileno())
        try:
            mapped = cls(file.fileno(), status.st_size, access=mmap.ACCESS_READ)
        except ValueError:  # It has become shorter since that size was read.
            raise FileChanged(path) from None
        mapped.guard()
        mapped.path = path
        mapped._descriptor = os.dup(file.fileno())
        mapped._close_descriptor = weakref.finalize(mapped, os.close, mapped._descriptor)
        mapped._close_descriptor.atexit = False
        mapped._opened = status
        mapped._sample = mapped._read_sample()
        times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
        mapped.version = f"{status.st_dev} {status.st_ino} {status.st_size} {times} {mapped._sample.hex()}"
        return mapped

    def status(self) -> os.stat_result:
        """The file's present size and times. Raises `FileChanged` if some of its bytes are gone."""
        try:
            status = os.fstat(self._descriptor)
        except OSError as error:  # A network file system forgets a file that another machine deletes.
            raise FileChanged(self.path) from error
        if self.has_failed or status.st_size != self._opened.st_size:
            raise FileChanged(self.path)
        return status

    def check(self) -> None:
        """Raise `FileChanged` if the file has been modified since it was opened."""
        status = self.status()
        if status.st_mtime_ns != self._opened.st_mtime_ns:
            raise FileChanged(self.path)
        # A new name or mode looks the same as a copy that has put the old time of modification back.
        if status.st_ctime_ns != self._opened.st_ctime_ns:
            if self._read_sample() != self._sample:
                raise FileChanged(self.path)
            self._opened = status

    def close(self) -> None:
        super().close()
        self._close_descriptor()

    def __exit__(self, *_: object) -> None:
        try:
            self.check()
        finally:
            self.close()

    def _read_sample(self) -> bytes:
        """A digest of evenly spaced pieces, which cover all of a small file. They are not left in resident memory."""
        digest = hashlib.sha256()
        for start in range(0, len(self), max(len(self) // _SAMPLES, _SAMPLE_BYTES)):
            digest.update(self[start : start + _SAMPLE_BYTES])
        if hasattr(mmap, "MADV_DONTNEED"):
            self.madvise(mmap.MADV_DONTNEED)
        return digest.digest()


def files_of(tensors: Iterable[StoredTensor]) -> list[MappedFile]:
    """The files that some tensors are read or made from."""
    sources = (origin.source for tensor in tensors for origin in tensor.origins)
    return list(dict.fromkeys(source for source in sources if isinstance(source, MappedFile)))


@contextmanager
def unchanged(tensors: Iterable[StoredTensor]) -> Iterator[None]:
    """Wrap code that reads the tensors. If a file changes, that is the error, whatever else has come of it."""
    files = files_of(tensors)

    def check() -> None:
        for file in files:
            file.check()

    check()
    try:
        yield
    except Exception:
        check()
        raise
    check()

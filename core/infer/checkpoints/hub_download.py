"""Downloads into Hugging Face's cache that report their progress, and go on where an interrupted one stopped.

The hub's client starts a file again after an interruption. So a pull fetches the file's blob itself, and leaves it to
the client only to link that into the snapshot.
"""

from __future__ import annotations

import logging
import re
import shutil
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from infer.checkpoints.hub_cache import Snapshot, cache_folder, explained
from infer.checkpoints.manifest import sha256_of
from infer.errors import InferError, format_bytes

log = logging.getLogger("infer")

Progress = Callable[[str, str, int, int], None]
"""Takes a file's name, its hash, the bytes of it that are here, and its size."""

PARTIAL = ".partial"
"""A repository's folder of unfinished files. Each is `HASH/NAME`, so only the same content continues it."""

_CHUNK_BYTES = 1 << 20
_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextmanager
def pulling(progress: Progress) -> Iterator[None]:
    """Within the block, opening a hub id brings it up to date, and each download reports its progress."""
    token = _progress.set(progress)
    try:
        yield
    finally:
        _progress.reset(token)


def is_pulling() -> bool:
    return _progress.get() is not None


def partial_files(repo: str) -> dict[str, list[Path]]:
    """The unfinished downloads of a repository, by the names of their files."""
    folder = cache_folder(repo) / PARTIAL
    found: dict[str, list[Path]] = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        found.setdefault("/".join(path.relative_to(folder).parts[1:]), []).append(path)
    return found


def download(snapshot: Snapshot, file: str) -> Path:
    """The path of a snapshot's file, once it is there. A load leaves that to the client, unless a pull has begun it."""
    progress = _progress.get()
    if snapshot.has(file) or (progress is None and file not in partial_files(snapshot.repo)):
        return snapshot.download(file)
    if progress is None:
        log.warning("going on with the download of %s of %s. `infer pull` shows its progress.", file, snapshot.repo)
    blob = _RemoteFile.of(snapshot, file).fetch(progress or (lambda *_: None))
    path = snapshot.download(file)
    with explained(f"{file} of {snapshot.repo}"):
        if not path.is_symlink():  # Without links, the client has made a copy.
            blob.unlink(missing_ok=True)
        for stale in partial_files(snapshot.repo).get(file, ()):
            stale.unlink(missing_ok=True)
        remove_empty_folders(cache_folder(snapshot.repo) / PARTIAL)
    return path


def remove_empty_folders(top: Path) -> None:
    for folder in [*sorted(top.rglob("*"), reverse=True), top]:
        with suppress(OSError):
            folder.rmdir()


@dataclass(frozen=True)
class _RemoteFile:
    """A file on the hub, with the hash that names its blob in the cache."""

    snapshot: Snapshot
    name: str
    etag: str
    size: int

    @classmethod
    def of(cls, snapshot: Snapshot, name: str) -> _RemoteFile:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        with explained(f"{name} of {snapshot.repo}"):
            metadata = get_hf_file_metadata(hf_hub_url(snapshot.repo, name, revision=snapshot.commit))
            if not re.fullmatch(r"\w[\w-]{0,127}", metadata.etag or "") or metadata.size is None:
                raise ValueError("it gives no valid hash and size")
        return cls(snapshot, name, str(metadata.etag), metadata.size)

    @property
    def _subject(self) -> str:
        return f"{self.name} of {self.snapshot.repo}"

    def fetch(self, progress: Progress) -> Path:
        """Put the file among the repository's blobs. One that is too large for plain HTTP is left to the client."""
        from huggingface_hub import constants
        from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

        repo = cache_folder(self.snapshot.repo)
        blob = repo / "blobs" / self.etag
        partial = repo / PARTIAL / self.etag / self.name
        lock = repo.parent / ".locks" / repo.name / f"{self.etag}.lock"  # The client takes the same one.
        with explained(self._subject):
            for folder in (blob.parent, lock.parent, self.snapshot.folder):
                folder.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if not blob.exists() and not self.snapshot.has(self.name) and self.size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
                self._complete(partial, progress)
                with explained(self._subject):
                    partial.replace(blob)
        return blob

    def _complete(self, partial: Path, progress: Progress) -> None:
        """Download the rest of the file. If the whole is wrong, the old part may be at fault, so it starts anew."""
        with explained(self._subject):
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
        start = partial.stat().st_size
        self._check_room(self.size - start, partial)
        progress(self.name, self.etag, min(start, self.size), self.size)
        while partial.stat().st_size < self.size:
            self._append(partial, progress)
        is_sha256 = re.fullmatch(r"[0-9a-f]{64}", self.etag)
        if partial.stat().st_size == self.size and (not is_sha256 or sha256_of(partial) == self.etag):
            return
        partial.unlink()
        if not start:
            raise InferError(f"cannot download {self._subject}: what arrived does not match its hash. Try again.")
        self._complete(partial, progress)

    def _append(self, partial: Path, progress: Progress) -> None:
        """Make one request. A connection that breaks is an error only if the file has not grown."""
        before = partial.stat().st_size
        with closing(self._receive(partial, before)) as sizes:
            while True:
                try:
                    size = next(sizes, None)
                except InferError:
                    if partial.stat().st_size > before:
                        return
                    raise
                if size is None:
                    return
                progress(self.name, self.etag, min(size, self.size), self.size)

    def _receive(self, partial: Path, start: int) -> Generator[int]:
        """Write what the hub sends from `start` on, and yield the file's size as it grows."""
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        with explained(self._subject):
            url = hf_hub_url(self.snapshot.repo, self.name, revision=self.snapshot.commit)
            headers = build_hf_headers() | {"Accept-Encoding": "identity"}
            if start:
                headers["Range"] = f"bytes={start}-{self.size - 1}"
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as reply:
                hf_raise_for_status(reply)
                # A server that ignores the range sends the whole file.
                with open(partial, "ab" if reply.status_code == 206 else "wb") as file:
                    reported = 0
                    for chunk in reply.iter_bytes():
                        file.write(chunk)
                        if file.tell() >= min(reported + _CHUNK_BYTES, self.size):
                            reported = file.tell()
                            yield reported
                        if file.tell() > self.size:
                            return
                    if file.tell() <= start:
                        raise ValueError("it sends only a part of the file")

    def _check_room(self, needed: int, partial: Path) -> None:
        free = shutil.disk_usage(partial.parent).free
        if needed > free:
            raise InferError(
                f"cannot download {self._subject}: it needs {format_bytes(needed)}, and the disk of the hub's cache "
                f"has {format_bytes(free)} free. Make room, or set HF_HUB_CACHE."
            )

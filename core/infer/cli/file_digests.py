"""The SHA-256 of files. That of a large file is kept in the cache, so the file is read once until it changes."""

from __future__ import annotations

from pathlib import Path

from infer.cache import cached_file, fingerprint
from infer.checkpoints.manifest import sha256_of
from infer.cli.output import note
from infer.errors import InferError, format_bytes
from infer.user_files import reading

WORTH_REMEMBERING = 16 << 20
_WORTH_ANNOUNCING = 1 << 30


def file_digest(path: Path) -> str:
    with reading(path):
        size = path.stat().st_size
        if size < WORTH_REMEMBERING:
            return sha256_of(path)
        version = _version(path)

    def write(entry: Path) -> None:
        if size >= _WORTH_ANNOUNCING:
            note(f"reading {path} ({format_bytes(size)}) to identify it. Later runs skip this.")
        with reading(path):
            digest = sha256_of(path)
            if _version(path) != version:
                raise InferError(f"{path} changed while it was read. Run this again once it is complete.")
        entry.write_text(digest, "ascii")

    return cached_file("digests", version, write).read_text("ascii")


def _version(path: Path) -> str:
    """A key that changes with any write. A program can restore a file's mtime, but not its ctime."""
    status = path.stat()
    return fingerprint(f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")

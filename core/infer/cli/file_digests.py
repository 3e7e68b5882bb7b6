"""The SHA-256 of files. That of a large file is kept in the cache, so the file is read once until it changes."""

from __future__ import annotations

from pathlib import Path

from infer.cache import cached_file, fingerprint
from infer.checkpoints.manifest import sha256_of
from infer.cli.output import note
from infer.errors import InferError, format_bytes

WORTH_REMEMBERING = 16 << 20
_WORTH_ANNOUNCING = 1 << 30


def file_digest(path: Path) -> str:
    try:
        size = path.stat().st_size
        if size < WORTH_REMEMBERING:
            return sha256_of(path)
        version = _version(path)
    except OSError as error:
        raise _unreadable(path, error) from error

    def write(entry: Path) -> None:
        if size >= _WORTH_ANNOUNCING:
            note(f"reading {path} ({format_bytes(size)}) to identify it. Later runs skip this.")
        try:
            digest = sha256_of(path)
            has_changed = _version(path) != version
        except OSError as error:
            raise _unreadable(path, error) from error
        if has_changed:
            raise InferError(f"{path} changed while it was read. Run this again once it is complete.")
        entry.write_text(digest, "ascii")

    return cached_file("digests", version, write).read_text("ascii")


def _version(path: Path) -> str:
    """Changes with any write. A program can put the time of modification back, but not the time of change."""
    status = path.stat()
    return fingerprint(f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


def _unreadable(path: Path, error: OSError) -> InferError:
    return InferError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.")

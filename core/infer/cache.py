"""The disk cache of things that are slow to build: compiled kernels and tokenizers."""

from __future__ import annotations

import atexit
import functools
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from infer.errors import InferError
from infer.forking import in_this_process

__all__ = ["cache_dir", "cached_file", "fingerprint"]

log = logging.getLogger("infer")

_WORKSPACE = ".building-"
_ABANDONED_S = 24 * 3600
_ROOM = 4 << 20
"""More bytes than a compiler writes for one kernel."""


def cache_dir() -> Path:
    folder = os.environ.get("INFER_CACHE_DIR") or platformdirs.user_cache_dir("infer")
    return Path(os.path.expanduser(folder)).absolute()


def fingerprint(*parts: str | bytes | memoryview) -> str:
    """A file name that changes with any of the parts."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:32]


def cached_file(section: str, name: str, build: Callable[[Path], object]) -> Path:
    """The path of a cache entry, which `build` writes first if it is missing or damaged.

    `name` must cover all that the content depends on. An entry appears whole or not at all, so processes may race.
    If the cache cannot take it, it goes to a folder that lasts as long as this process.
    """
    folder = cache_dir() / section
    if entry := _intact(folder / name):
        return entry
    try:
        return _add(folder, name, build)
    except _Unwritable as error:
        reason = str(error)
    try:
        folder = _temporary_cache(cache_dir(), reason) / section
        return _intact(folder / name) or _add(folder, name, build)
    except _Unwritable as error:
        raise InferError(
            f"cannot write to the cache {cache_dir()} ({reason}), nor to a temporary folder ({error}). "
            "Make room, or set INFER_CACHE_DIR."
        ) from error


def is_cached(section: str, name: str) -> bool:
    return _intact(cache_dir() / section / name) is not None


class _Unwritable(Exception):
    """The place is at fault, and not what was to be built there."""


def _add(folder: Path, name: str, build: Callable[[Path], object]) -> Path:
    with _blaming_the_place():
        folder.mkdir(parents=True, exist_ok=True)
        _sweep(folder)
        # Not a TemporaryDirectory, which a child that is forked meanwhile would remove when it exits.
        scratch = tempfile.mkdtemp(dir=folder, prefix=_WORKSPACE)
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        draft = Path(scratch) / name
        try:
            build(draft)
        except Exception:
            with _blaming_the_place():  # Each compiler has its own words for a full disk, so it is tried.
                draft.with_name("room").write_bytes(os.urandom(_ROOM))
            raise
        entry = folder / name / (fingerprint(draft.read_bytes()) + draft.suffix)
        with _blaming_the_place():
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.parent.is_file():
                entry.parent.unlink(missing_ok=True)
            entry.parent.mkdir(exist_ok=True)
            # A rival's is left alone: Windows cannot replace a library that is loaded.
            return _intact(entry.parent) or draft.replace(entry)


@contextmanager
def _blaming_the_place() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _Unwritable(error.strerror) from error


def _intact(folder: Path) -> Path | None:
    """An entry is a folder whose file is named for its own content, which shows any damage."""
    with suppress(OSError):
        for file in folder.iterdir():
            if file.is_file() and file.stem == fingerprint(file.read_bytes()):
                return file
    return None


@functools.cache
def _sweep(folder: Path) -> None:
    """Remove the workspaces of processes that were killed."""
    for workspace in folder.glob(f"{_WORKSPACE}*"):
        with suppress(OSError):
            if workspace.stat().st_mtime < time.time() - _ABANDONED_S:
                shutil.rmtree(workspace)


@functools.cache
def _temporary_cache(instead_of: Path, reason: str) -> Path:
    with _blaming_the_place():
        folder = tempfile.mkdtemp(prefix="infer-")
    atexit.register(in_this_process(shutil.rmtree), folder, ignore_errors=True)
    log.warning("cannot write to the cache %s (%s), so loading is slower. Set INFER_CACHE_DIR.", instead_of, reason)
    return Path(folder)

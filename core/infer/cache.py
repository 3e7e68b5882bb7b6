"""The disk cache of things that are slow to build: compiled kernels and tokenizers."""

from __future__ import annotations

import atexit
import functools
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

__all__ = ["cache_dir", "cached_file", "fingerprint"]

log = logging.getLogger("infer")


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
    """
    folder = cache_dir() / section
    if entry := _intact(folder / name):
        return entry
    try:
        folder.mkdir(parents=True, exist_ok=True)
        workspace = tempfile.TemporaryDirectory(dir=folder, prefix=".building-")
    except OSError as error:
        folder = _temporary_cache(cache_dir(), error.strerror)
        if entry := _intact(folder / name):
            return entry
        workspace = tempfile.TemporaryDirectory(dir=folder)
    with workspace as scratch:
        draft = Path(scratch) / name
        build(draft)
        entry = folder / name / (fingerprint(draft.read_bytes()) + draft.suffix)
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        elif entry.parent.is_file():
            entry.parent.unlink(missing_ok=True)
        entry.parent.mkdir(exist_ok=True)
        draft.replace(entry)
    return entry


def is_cached(section: str, name: str) -> bool:
    return _intact(cache_dir() / section / name) is not None


def _intact(folder: Path) -> Path | None:
    """An entry is a folder whose file is named for its own content, which shows any damage."""
    try:
        return next((file for file in folder.iterdir() if file.stem == fingerprint(file.read_bytes())), None)
    except OSError:
        return None


@functools.cache
def _temporary_cache(instead_of: Path, reason: str | None) -> Path:
    log.warning("cannot write to the cache %s (%s), so loading is slower. Set INFER_CACHE_DIR.", instead_of, reason)
    folder = tempfile.mkdtemp(prefix="infer-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)

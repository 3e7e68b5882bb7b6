"""The disk cache of things that are slow to build: compiled kernels, and what was measured or checked."""

from __future__ import annotations

import atexit
import functools
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from infer.errors import InferError
from infer.forking import in_this_process

__all__ = ["cache_dir", "cached_file", "fingerprint"]

log = logging.getLogger("infer")

_TEST_WRITE_BYTES = 4 << 20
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


def cached_file(section: str, name: str, build: Callable[[Path], object], activity: str | None = None) -> Path:
    """The path of a cache entry, which `build` writes first if it is missing or damaged.

    `name` must cover all that the content depends on. An entry appears atomically, so processes may race.
    If the cache cannot take it, it goes to a folder that lasts as long as this process.
    While it is built, the command line shows the `activity`, such as "Compiling kernels", on a terminal.
    """
    if activity:
        build = _reporting(activity)(build)
    folder = cache_dir() / section
    try:
        return _intact(folder / name) or _add(folder, name, build)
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


def read_entry(section: str, name: str) -> bytes | None:
    """What `replace_entry` last wrote under a name, if that is there and intact."""
    found = _intact_content(cache_dir() / section / name)
    return found and found[1]


def replace_entry(section: str, name: str, content: bytes) -> None:
    """Write an entry that only saves time, in the place of any other. If the cache cannot take it, nothing happens."""
    folder = cache_dir() / section
    shutil.rmtree(folder / name, ignore_errors=True)
    with suppress(_Unwritable, OSError):
        _add(folder, name, lambda file: file.write_bytes(content))


@contextmanager
def _reporting(activity: str) -> Iterator[None]:
    progress = log.getChild("progress")
    progress.debug("%s: one has begun", activity, extra={"activity": activity, "has_ended": False})
    try:
        yield
    finally:
        progress.debug("%s: one has ended", activity, extra={"activity": activity, "has_ended": True})


class _Unwritable(Exception):
    """The cache's folder is at fault, and not the function that builds the entry."""


def _add(folder: Path, name: str, build: Callable[[Path], object]) -> Path:
    with _writing_cache():
        folder.mkdir(parents=True, exist_ok=True)
        # Not a TemporaryDirectory, which a child that is forked meanwhile would remove when it exits.
        scratch = Path(tempfile.mkdtemp(dir=folder, prefix=".building-"))
    built = scratch / name
    try:
        try:
            build(built)
        except Exception:
            with _writing_cache():  # Each compiler has its own words for a full disk, so the disk is tested.
                (scratch / "test").write_bytes(os.urandom(_TEST_WRITE_BYTES))
            raise
        entry = folder / name / (fingerprint(built.read_bytes()) + built.suffix)
        with _writing_cache():
            entry.parent.mkdir(0o755, exist_ok=True)
            with suppress(OSError):  # The file system may have no permissions.
                built.chmod(built.stat().st_mode & 0o755)
            # Another process's entry is left alone, since Windows cannot replace a library that is loaded.
            return _intact(entry.parent) or built.replace(entry)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _writing_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _Unwritable(error.strerror) from error


def _intact(folder: Path) -> Path | None:
    found = _intact_content(folder)
    return found and found[0]


def _intact_content(folder: Path) -> tuple[Path, bytes] | None:
    """An entry is a folder whose file is named for its own content, which shows any damage."""
    with suppress(OSError):
        for file in folder.iterdir():
            if file.is_file() and is_trusted(file.lstat()):
                with file.open("rb") as opened:
                    # What was opened is checked too, since the file may have been swapped meanwhile.
                    content = opened.read() if is_trusted(os.fstat(opened.fileno())) else None
                if content is not None and file.stem == fingerprint(content):
                    return file, content
    return None


def is_trusted(status: os.stat_result) -> bool:
    """An entry may be a program, so one that another user has put in a shared cache is not used."""
    return not hasattr(os, "geteuid") or status.st_uid in (os.geteuid(), 0)


@functools.cache
def _temporary_cache(instead_of: Path, reason: str) -> Path:
    with _writing_cache():
        folder = tempfile.mkdtemp(prefix="infer-")
    atexit.register(in_this_process(shutil.rmtree), folder, ignore_errors=True)
    log.warning("cannot write to the cache %s (%s), so loading is slower. Set INFER_CACHE_DIR.", instead_of, reason)
    return Path(folder)

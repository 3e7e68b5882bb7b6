"""Identifies installed code, for the keys of cache entries that the code makes."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Iterator

_IMPORTED_NS = time.time_ns()
"""The plugin loader imports this module, so no plugin's code was read before this time."""


@functools.lru_cache(256)
def code_version(kind: type) -> str | None:
    """A text that changes with any file of the packages that define a class and its bases.

    It is None if files do not identify the class: it was typed in or made by a function, or they have changed since
    this process started, so that the code in memory may be older than they are.
    """
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__} - sys.stdlib_module_names
    versions = [_package_version(package) for package in sorted(packages)]
    if "<locals>" in kind.__qualname__ or None in versions:
        return None
    return f"{kind.__module__}.{kind.__qualname__} {versions}"


@functools.cache
def _package_version(name: str) -> str | None:
    import hashlib

    module = sys.modules.get(name)
    try:
        if hasattr(module, "__path__"):
            files = [file for folder in vars(module)["__path__"] for file in _files_under(folder)]
        else:
            files = [getattr(module, "__file__", None) or ""]
        statuses = {file: os.stat(file) for file in sorted(files)}
    except OSError:
        return None
    if any(status.st_ctime_ns > _IMPORTED_NS for status in statuses.values()):
        return None
    facts = [(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for file, status in statuses.items()]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _files_under(folder: str) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file():
                yield entry.path
            elif entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
                yield from _files_under(entry.path)

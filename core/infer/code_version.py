"""Identifies installed code, for the keys of cache entries that the code makes."""

from __future__ import annotations

import enum
import functools
import os
import re
import sys
import time
import types
from collections.abc import Iterator

_IMPORTED_NS = time.time_ns()
"""The plugin loader imports this module, so no plugin's code was read before this time."""
_HEAP_TYPE = 1 << 9
"""The flag of a class that a `class` statement has made."""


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


def identity_of(value: object) -> str | None:
    """A text that is the same in another process only if a value is, with the code of all that it refers to.

    Objects go by their classes and attributes, and functions by their code, their defaults and what they close over.
    It is None if any part cannot be told so. A module's variables are taken to follow from its package's files.
    """
    try:
        return _described(value)
    except (_Unidentified, RecursionError, ValueError):  # The last is for a closure with an empty cell.
        return None


class _Unidentified(Exception):
    """A part of a value is unknown to the files."""


def _described(value: object) -> str:
    if value is None or type(value) in (bool, int, float, str, bytes, range):
        return repr(value)
    kind: type = value if isinstance(value, type) else type(value)
    parts: object
    match value:
        case type():
            parts = "class"
        case enum.Enum():
            parts = value.name
        case tuple() | list():
            attributes = _described(vars(value)) if hasattr(value, "__dict__") else ""
            return f"{_known(code_version(kind))}({', '.join(map(_described, value))}){attributes}"
        case set() | frozenset():
            parts = sorted(map(_described, value))
        case dict():
            parts = [*value.items(), getattr(value, "default_factory", None)]
        case re.Pattern():
            parts = value.pattern, value.flags
        case functools.partial():
            parts = value.func, value.args, value.keywords
        case types.MethodType():
            parts = value.__func__, value.__self__
        case types.FunctionType():
            parts = _parts_of_function(value)
        case types.BuiltinFunctionType() if value.__module__ in sys.stdlib_module_names:
            parts = value.__module__, value.__qualname__
        case _:
            parts = _attributes(value)
    return f"{_known(code_version(kind))}({_described(parts)})"


def _parts_of_function(function: types.FunctionType) -> object:
    code = function.__code__
    if code.co_filename.startswith("<"):  # It was typed in, or made by `exec`.
        raise _Unidentified
    module = function.__globals__.get("__name__", "")
    package = module.partition(".")[0]
    version = sys.version if package in sys.stdlib_module_names else _known(_package_version(package))
    # Two lambdas on one line differ in the columns of their line tables.
    place = module, code.co_qualname, code.co_firstlineno, code.co_linetable
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    return version, place, function.__defaults__, function.__kwdefaults__, closure


def _attributes(value: object) -> dict[str, object]:
    """An object's attributes, without those that it has derived from the others and cached."""
    kind = type(value)
    own_bases = (base for base in kind.__mro__ if base.__module__ not in ("abc", "typing") and base is not object)
    # Slots and the classes of extension modules keep state where it cannot be listed.
    if any(vars(base).get("__slots__") or not base.__flags__ & _HEAP_TYPE for base in own_bases):
        raise _Unidentified
    if not hasattr(value, "__dict__"):
        raise _Unidentified
    attributes = vars(value).items()
    return {name: x for name, x in attributes if not isinstance(getattr(kind, name, None), functools.cached_property)}


def _known(version: str | None) -> str:
    if version is None:
        raise _Unidentified
    return version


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

"""What a forked child needs. It has its parent's memory, with every lock as it was, and only the thread that forked.

Nothing here makes the parent wait. The child repairs what it can, and refuses to use the rest.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, Protocol

from infer.errors import InferError

__all__ = ["in_this_process", "keep_for_ever"]

P = ParamSpec("P")

USE_SPAWN = "Start child processes with multiprocessing's spawn method"


class Repairable(Protocol):
    """An object with locks or threads, which it resets in a forked child."""

    def after_fork(self) -> None:
        """Called in the child, before any other code runs there."""


class ForkSafeLock:
    """A lock that is free in a forked child. It suits work that may be left at any point and begun again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        repair_after_fork(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def after_fork(self) -> None:
        self._lock = threading.Lock()


class _Process:
    """What a forked child must know about this process. There is one instance."""

    def __init__(self) -> None:
        self.repairables = weakref.WeakValueDictionary[int, Repairable]()
        self.unsafe_threads: list[int] = []
        self.is_unusable = False

    def after_fork(self) -> None:
        others = {*self.unsafe_threads, *_importing_threads()} - {threading.get_ident()}
        self.is_unusable |= bool(others)
        if sys.version_info < (3, 12):
            _free_cached_properties()
        for repairable in list(self.repairables.values()):
            repairable.after_fork()


_PROCESS = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_PROCESS.after_fork)


def repair_after_fork(repairable: Repairable) -> None:
    """Call the object's `after_fork` in each child that is forked while the object lives."""
    _PROCESS.repairables[id(repairable)] = repairable


@contextmanager
def fork_unsafe() -> Iterator[None]:
    """Wrap a call into a library that may hold locks of its own. A child that is forked meanwhile is unusable."""
    _PROCESS.unsafe_threads.append(threading.get_ident())
    try:
        yield
    finally:
        _PROCESS.unsafe_threads.remove(threading.get_ident())


def check_process() -> None:
    """Raise in a child that could wait for ever for a lock that cannot be repaired."""
    if _PROCESS.is_unusable:
        raise InferError(
            "this process was forked while another thread was importing a module or calling a library, so it cannot "
            f"run a model. {USE_SPAWN}, or fork before starting threads."
        )


def in_this_process(cleanup: Callable[P, object]) -> Callable[P, None]:
    """A cleanup that does nothing in a forked child, for a finalizer or `atexit`. What it frees is the parent's."""
    process = os.getpid()

    def guarded(*arguments: P.args, **keywords: P.kwargs) -> None:
        if os.getpid() == process:
            cleanup(*arguments, **keywords)

    return guarded


def keep_for_ever(root: object) -> None:
    """No destructor runs for it or for anything that it refers to, not even when the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(root))


def _importing_threads() -> set[int]:
    """Python leaves a module that is half imported locked, and has no public way to tell."""
    bootstrap: Any = sys.modules["_frozen_importlib"]
    locks = (reference() for reference in list(bootstrap._module_locks.values()))
    return {lock.owner for lock in locks if lock is not None and lock.owner is not None}


def _free_cached_properties() -> None:
    """Before Python 3.12, each has one lock for all instances of its class."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("infer") and module]
    classes = {each for module in modules for each in vars(module).values() if issubclass(type(each), type)}
    for owner in classes:
        for attribute in vars(owner).values():
            if type(attribute) is functools.cached_property:
                vars(attribute)["lock"] = threading.RLock()

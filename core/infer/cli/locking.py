"""Keeps two processes from writing one file."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from infer.errors import InferError
from infer.user_files import file_id, writing


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock on a hidden file beside the path, or raise if another process does. A process's end releases it."""
    lock_path = path.with_name(f".{path.name}.lock")
    with ExitStack() as held:
        with writing(path):
            lock = held.enter_context(lock_path.open("ab"))
            # A process that ended between the opening and the locking has removed the file that was opened.
            is_ours = _try_lock(lock) and file_id(lock) == file_id(lock_path)
        if not is_ours:
            raise InferError(f"another run is writing {path}. Wait for it to end, or name another file.")
        try:
            yield
        finally:
            if sys.platform == "win32":  # It removes no file that is open, so a rival's lock is safe there too.
                lock.close()
            with suppress(OSError):
                os.unlink(lock_path)


def _try_lock(file: BinaryIO) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        raise InferError(f"cannot lock {file.name}: {error.strerror}. Write to a disk that has file locks.") from error
    return True

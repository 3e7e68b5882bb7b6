"""A batch's output file, which is also its record of what is done."""

from __future__ import annotations

import json
import logging
import os
import re
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from infer.cli.prompt import filled_lines
from infer.cli.records import Record
from infer.errors import InferError
from infer.user_files import STRAY_BYTE, NotText, file_id, read_file, replacing, writing

log = logging.getLogger("infer")

Digests = Mapping[int, Sequence[str]]
"""For each line's number, the digests by which its result may be stored. The first is the present form."""

_LINE_START = '{"line": '
_WAY_OUT = "Name another file, or delete it."


@contextmanager
def open_journal(name: str) -> Iterator[Journal]:
    """Open a journal, without reading it yet. A lock on a hidden file beside it keeps other runs out meanwhile."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path) and not path.is_file():
        raise InferError(f"{path} is not a plain file. Name one, or leave out --output to use stdout.")
    if path.is_symlink():
        path = Path(os.path.realpath(path))
    lock_path = path.with_name(f".{path.name}.lock")
    with ExitStack() as stack:
        with writing(path):
            lock = stack.enter_context(lock_path.open("ab"))
            # A process that ended between the opening and the locking has removed the file that was opened.
            is_ours = _try_lock(lock) and file_id(lock) == file_id(lock_path)
        if not is_ours:
            raise InferError(f"another run is writing {path}. Wait for it to end, or name another file.")
        try:
            yield Journal(path)
        finally:
            if sys.platform == "win32":  # It removes no file that is open, so another run's lock is safe there too.
                lock.close()
            with suppress(OSError):
                lock_path.unlink()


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


class Journal:
    """The output file of a batch, from which it resumes. Results are appended as they come, and sorted at the end.

    A finished result that answers no present request moves to a second file, and comes back when its request does.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unused_path = path.with_name(f"{path.name}.unused")
        self.results: dict[int, Record] = {}
        """The result of each line that has one."""
        self.set_aside = 0
        """How many results `resume` last moved to the second file."""
        self.adopted = 0
        """How many results of the format's first version `resume` last took up, and tied to this run's model."""
        self._lock = threading.Lock()

    def resume(self, digests: Digests, made_with: Record, context: int | None = None) -> None:
        """Take up the stored results that answer these lines. A file of another run is refused, and left alone.

        A reply that was cut because memory allowed only a short context counts only if this `context` is the same.
        """
        stored = _read_results(self.path)
        unused = _read_results(self.unused_path)
        for result in stored:
            self._check_made_with(result.get("made_with", made_with), made_with)
        candidates = [result for result in stored + unused if result.get("made_with", made_with) == made_with]
        self._check_same_batch(stored, candidates, digests)
        if "quantize" in made_with:
            candidates = [result for result in candidates if "made_with" in result]
            if any("made_with" not in result for result in stored):
                log.warning("an earlier release did not record --quantize with its results, so they are made again.")

        chosen = _assign([each for each in candidates if each.get("short_context") in (None, context)], digests)
        taken = set(map(id, chosen.values()))
        leaving = [result for result in stored if id(result) not in taken]
        staying_unused = [result for result in unused if id(result) not in taken]
        self.results = {
            number: result | {"line": number, "request": digests[number][0], "made_with": made_with}
            for number, result in chosen.items()
        }
        self.adopted = sum("made_with" not in result for result in chosen.values())
        self.set_aside = len(leaving)

        # In this order, each result is in one of the files wherever the process stops.
        if leaving:
            _write_results(self.unused_path, unused + leaving)
        if self.results or self.path.exists():
            self.tidy()
        if unused and not staying_unused and not leaving:
            with writing(self.unused_path):
                self.unused_path.unlink()
        elif len(staying_unused) < len(unused):
            _write_results(self.unused_path, staying_unused + leaving)

    def add(self, result: Record) -> None:
        """Append a result as a complete line, or not at all. Any thread may call it."""
        with self._lock, writing(self.path):
            self.results[result["line"]] = result
            size = self.path.stat().st_size if self.path.exists() else 0
            try:
                with self.path.open("ab") as file:
                    file.write(_line(result))
            except OSError:
                with suppress(OSError):
                    os.truncate(self.path, size)
                raise

    def tidy(self) -> None:
        """Write the file again, in the order of the requests."""
        _write_results(self.path, (self.results[number] for number in sorted(self.results)))

    def _check_made_with(self, theirs: Record, ours: Record) -> None:
        for name in (*ours, *theirs):
            if theirs.get(name) == ours.get(name):
                continue
            if name == "model":
                cause = "another model, or of this one before its files changed"
            else:
                cause = f"a run whose {name} was {theirs.get(name, 'the default')}"
                cause += f", not {ours.get(name, 'the default')}"
            raise InferError(f"{self.path} holds results of {cause}. {_WAY_OUT}")

    def _check_same_batch(self, stored: Sequence[Record], candidates: Sequence[Record], digests: Digests) -> None:
        """A file that answers none of the requests was named by mistake, unless its only request has been edited."""
        wanted = {digest for each in digests.values() for digest in each}
        if any(result["request"] in wanted for result in candidates):
            return
        if any("made_with" not in result for result in stored):
            raise InferError(
                f"{self.path} holds results of an earlier release, which count only for the same requests, flags and "
                f"name of the model. {_WAY_OUT}"
            )
        if len(stored) > 1:
            raise InferError(f"{self.path} holds results of other requests, images or generation options. {_WAY_OUT}")


def _assign(results: Iterable[Record], digests: Digests) -> dict[int, Record]:
    """Give each line a result with one of its digests. Equal requests each get their own, since they may sample."""
    waiting = defaultdict[str, deque[Record]](deque)
    for result in results:
        waiting[result["request"]].append(result)
    chosen = {}
    for number, names in digests.items():
        queue = next((waiting[name] for name in names if waiting.get(name)), None)
        if queue:
            chosen[number] = queue.popleft()
    return chosen


def _read_results(path: Path) -> list[Record]:
    """The finished results in a file, without failures, which are run again."""
    if not os.path.exists(path):
        return []
    try:
        lines = list(filled_lines(read_file(path, strict=False).rstrip("\0")))  # A power cut may leave zeros.
    except NotText:
        raise InferError(f"{path} holds something other than a batch's results. {_WAY_OUT}") from None
    results = []
    for number, line in lines:
        try:
            result = json.loads(line)
        except (ValueError, RecursionError):
            if number == lines[-1][0] and _is_torn(line, path):
                break
            result = None
        if not _is_result(result) or STRAY_BYTE.search(line):
            raise InferError(f"line {number} of {path} is not a batch's result. Name another file, or mend that line.")
        if result.get("error") is None:
            results.append(result)
    return results


def _is_torn(last_line: str, path: Path) -> bool:
    """Whether a run was killed as it wrote the line. One that has its end was finished, and damaged later."""
    has_end = last_line.rstrip().endswith("}") and b"\n" in path.read_bytes()[-2:]
    return _LINE_START.startswith(last_line[: len(_LINE_START)]) and not has_end


def _write_results(path: Path, results: Iterable[Record]) -> None:
    with replacing(path) as file:
        file.writelines(map(_line, results))


def _line(result: Record) -> bytes:
    return json.dumps(result).encode() + b"\n"


def _is_result(value: Any) -> bool:
    match value:
        case {"line": int(), "request": str(), "made_with": made_with}:
            return isinstance(made_with, dict)
        case {"line": int(), "request": str(digest)}:  # The format's first version.
            return re.fullmatch("[0-9a-f]{16}", digest) is not None
    return False

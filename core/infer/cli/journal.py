"""A batch's output file, which is also its record of what is done."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from infer.cli.prompt import filled_lines
from infer.cli.records import Record
from infer.errors import InferError
from infer.user_files import NotText, read_file, replacing, writing


class Journal:
    """Results are added as they come, and put in order at the end. Each has its line's number, and its `request`."""

    def __init__(self, path: str, requests: Mapping[int, str]) -> None:
        """`requests` has a digest for each line. Results that a run before has left for them are kept."""
        self._path, self.results = Path(os.path.expanduser(path)), dict[int, Record]()
        is_new = not os.path.lexists(self._path)
        lines = defaultdict[str, list[int]](list)
        for number, digest in requests.items():
            lines[digest].append(number)
        for result in self._earlier():
            if "error" not in result:
                if not lines.get(digest := str(result["request"])):
                    raise self._foreign()
                number = lines[digest].pop(0)
                self.results[number] = result | {"line": number}
        self.tidy()
        if is_new:  # It can be written, and stays away until there is a result.
            self._path.unlink()

    def add(self, result: Record) -> None:
        """The line is added whole, or not at all."""
        self.results[result["line"]] = result
        with writing(self._path):
            size = self._path.stat().st_size if self._path.exists() else 0
            try:
                with self._path.open("ab") as file:
                    file.write(_line(result))
            except OSError:
                with suppress(OSError):
                    os.truncate(self._path, size)
                raise

    def tidy(self) -> None:
        with replacing(self._path) as file:
            file.writelines(_line(self.results[number]) for number in sorted(self.results))

    def _earlier(self) -> Iterator[Record]:
        if not os.path.exists(self._path):
            return
        if not self._path.is_file():
            raise InferError(f"{self._path} is not a plain file. Name one, or leave out --output to use stdout.")
        try:
            lines = [line for _, line in filled_lines(read_file(self._path))]
        except NotText:
            raise self._foreign() from None
        for line in lines:
            try:
                result = json.loads(line)
            except (ValueError, RecursionError):
                if line is lines[-1] and '{"line": '.startswith(line[:9]):  # The run before was killed as it wrote.
                    return
                raise self._foreign() from None
            if not _is_result(result):
                raise self._foreign()
            yield result

    def _foreign(self) -> InferError:
        return InferError(
            f"{self._path} holds something other than results of these requests, with this model and these flags. "
            "Name another file, or delete it."
        )


def _line(result: Record) -> bytes:
    return json.dumps(result).encode() + b"\n"


def _is_result(value: Any) -> bool:
    match value:
        case {"line": int(), "request": str(digest)}:
            return re.fullmatch("[0-9a-f]{16}", digest) is not None
    return False

"""A batch's output file, which is also its record of what is done."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from infer.errors import InferError

Result = dict[str, Any]


class Journal:
    """Results are added as they come, and put in order at the end. Each has its line's number, and its `request`."""

    def __init__(self, path: Path, requests: Mapping[int, str]) -> None:
        """`requests` has a digest for each line. Results that a run before has left for them are kept."""
        self._path, self.results = path, dict[int, Result]()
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

    def add(self, result: Result) -> None:
        self.results[result["line"]] = result
        with self._explained(), self._path.open("a", encoding="ascii") as file:
            file.write(json.dumps(result) + "\n")

    def tidy(self) -> None:
        """The file is replaced whole, or not at all."""
        target = self._path.resolve()
        with self._explained(), tempfile.TemporaryDirectory(dir=target.parent, prefix=".writing-") as folder:
            draft = Path(folder) / target.name
            draft.write_text("".join(json.dumps(self.results[n]) + "\n" for n in sorted(self.results)), "ascii")
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)

    def _earlier(self) -> Iterator[Result]:
        with self._explained():
            if self._path.exists() and not self._path.is_file():
                raise InferError(f"{self._path} is not a plain file. Name one, or leave out --output to use stdout.")
            *whole, torn = self._path.read_bytes().split(b"\n") if self._path.exists() else [b""]
        for line in filter(bytes.strip, [*whole, torn]):
            try:
                result = json.loads(line)
            except (ValueError, RecursionError):
                if line is torn and b'{"line": '.startswith(line[:9]):  # The run before was stopped as it wrote.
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

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InferError(
                f"cannot use {self._path}: {error.strerror}. Choose a writable place with room."
            ) from error


def _is_result(value: Any) -> bool:
    match value:
        case {"line": int(), "request": str(digest)}:
            return re.fullmatch("[0-9a-f]{16}", digest) is not None
    return False

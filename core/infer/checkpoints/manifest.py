"""Lists of SHA-256 hashes, as `sha256sum` writes and checks them."""

from __future__ import annotations

import codecs
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from infer.checkpoints.files import MAX_JSON_BYTES, damaged

_LINES = (
    r"(?P<escaped>\\?)(?P<hash>[0-9a-fA-F]{64}) [ *]?(?P<name>[^\0]+)",
    r"(?P<escaped>\\?)SHA256 \((?P<name>[^\0]+)\) = (?P<hash>[0-9a-fA-F]{64})",
)
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}
_MEANINGS = {escape: character for character, escape in _ESCAPES.items()}


def is_manifest(path: Path) -> bool:
    return re.fullmatch(r".+\.sha256|sha256sums(\.txt)?", path.name.lower(), re.DOTALL) is not None and path.is_file()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def manifest_text(hashes: Mapping[str, str]) -> bytes:
    """From each file's name to its hash."""
    lines = []
    for name, digest in hashes.items():
        written = name.translate(str.maketrans(_ESCAPES))
        lines.append(("" if written == name else "\\") + f"{digest}  {written}\n")
    return os.fsencode("".join(lines))


def read_manifest(path: Path) -> dict[str, str]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise damaged(path, "it is too large for a list of hashes")
    if (text := path.read_bytes()).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell writes it.
        text = text.decode("utf-16", "replace").encode()
    hashes: dict[str, str] = {}
    for number, raw in enumerate(text.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if not (line := os.fsdecode(raw.strip())) or line.startswith("#"):
            continue
        if re.fullmatch(r"[0-9a-fA-F]{64}", line) and path.suffix.lower() == ".sha256":
            line += f"  {path.stem}"  # A hash alone is that of the file after which the manifest is named.
        if not (match := next(filter(None, (re.fullmatch(pattern, line) for pattern in _LINES)), None)):
            raise damaged(path, f"line {number} is not a SHA-256 hash and a file's name")
        name = (
            re.sub(r"\\[\\nr]", lambda each: _MEANINGS[each[0]], match["name"]) if match["escaped"] else match["name"]
        )
        if hashes.setdefault(str(PurePosixPath(name)), digest := match["hash"].lower()) != digest:
            raise damaged(path, f"it gives {name} two hashes")
    return hashes

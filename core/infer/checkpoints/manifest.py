"""Lists of SHA-256 hashes, as `sha256sum` writes and checks them."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from infer.checkpoints.files import MAX_JSON_BYTES, damaged

_GNU_LINE = re.compile(r"(?P<escaped>\\?)(?P<hash>[0-9a-fA-F]{64}) [ *]?(?P<name>[^\0]+)")
_BSD_LINE = re.compile(r"(?P<escaped>\\?)SHA256 \((?P<name>[^\0]+)\) = (?P<hash>[0-9a-fA-F]{64})")
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}
_MEANINGS = {escape: character for character, escape in _ESCAPES.items()}


def is_manifest(path: Path) -> bool:
    return re.fullmatch(r".+\.sha256|sha256sums(\.txt)?", path.name.lower(), re.DOTALL) is not None and path.is_file()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def manifest_text(hashes: Mapping[str, str]) -> bytes:
    """The content of a manifest, given each file's name and hash."""
    lines = []
    for name, digest in hashes.items():
        written = name.translate(str.maketrans(_ESCAPES))
        lines.append(("" if written == name else "\\") + f"{digest}  {written}\n")
    return os.fsencode("".join(lines))


def read_manifest(path: Path) -> dict[str, str]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise damaged(path, "it is too large for a list of hashes")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError:
        raise damaged(path, "it is not text") from None
    hashes: dict[str, str] = {}
    for number, raw in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = raw.strip(" \t\v\f")
        if not line or line.startswith("#"):
            continue
        if re.fullmatch(r"[0-9a-fA-F]{64}", line) and path.suffix.lower() == ".sha256":
            line += f"  {path.stem}"  # A hash alone is that of the file after which the manifest is named.
        match = _GNU_LINE.fullmatch(line) or _BSD_LINE.fullmatch(line)
        if not match:
            raise damaged(path, f"line {number} is not a SHA-256 hash and a file's name")
        name = match["name"]
        if match["escaped"]:
            name = re.sub(r"\\[\\nr]", lambda escape: _MEANINGS[escape[0]], name)
        digest = match["hash"].lower()
        if hashes.setdefault(str(PurePosixPath(name)), digest) != digest:
            raise damaged(path, f"it gives {name} two hashes")
    return hashes

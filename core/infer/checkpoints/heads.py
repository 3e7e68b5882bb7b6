"""Where a multi-token head may be, if it is published apart from its model. Only names are looked at here."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from infer.checkpoints import hub
from infer.checkpoints.base import Checkpoint
from infer.checkpoints.gguf_names import GGUFName, ggufs_in, identity_of, quantization_in, words_of
from infer.checkpoints.hub import HubId
from infer.checkpoints.sources import Source, parse_source

_HEAD_WORDS = frozenset({"mtp", "assistant"})
_MOST_CANDIDATES = 3
"""Each one on the hub costs a request for its header."""


def heads_for(source: Source, model: Checkpoint, suffix: str | None, *, other_repos: bool) -> list[Source]:
    """The sources beside a model that are named as its head, the likeliest first.

    That of a Hugging Face folder or repository has the model's name and a `suffix`.
    """
    origin = parse_source(source)
    if model.convention == "hf":
        if not suffix:
            return []
        if isinstance(origin, HubId):
            return [origin.repo + suffix] if other_repos else []
        folder = Path(os.path.abspath(model.path) + suffix)
        return [folder] if os.path.isdir(folder) else []
    if isinstance(origin, HubId):
        snapshot, name = hub.origin_of(origin.repo, model.path)
        heads = heads_among(snapshot.saved_listing() or snapshot.downloaded_files(), name)
        if not other_repos:  # Unasked, only what is certainly a head is fetched.
            downloaded = set(snapshot.downloaded_files())
            heads = [each for each in heads if each.files[0] in downloaded or _is_certain(each)]
        return [str(HubId(origin.repo, each.name, snapshot.commit)) for each in heads]
    folder = model.path.absolute().parent
    name = model.path.name
    if quantization_in(folder.name) and not identity_of(folder.name):  # A repository with a folder per quantisation.
        name = f"{folder.name}/{name}"
        folder = folder.parent
    files = [file for inner in {"", "MTP", name.rpartition("/")[0]} for file in _listing(folder, inner)]
    return [folder / each.files[0] for each in heads_among(files, name)]


def _is_certain(gguf: GGUFName) -> bool:
    """A leading mark is a head's for certain, while `m-MTP` may be a whole model that includes one."""
    return any(mark.endswith("-") for mark in gguf.companion_marks)


def heads_among(files: Iterable[str], model: str) -> list[GGUFName]:
    """The GGUFs of a listing that are marked as heads, and named after the `model` file or after none."""
    own = next(iter(ggufs_in([model])), GGUFName(model, (model,)))

    def identity(gguf: GGUFName) -> str:
        return "".join(identity_of(word) for word in words_of(gguf.stem) if word not in _HEAD_WORDS)

    def is_head(gguf: GGUFName) -> bool:
        is_marked = not _HEAD_WORDS.isdisjoint(gguf.words) and not gguf.is_tower
        return is_marked and gguf.name != own.name and identity(gguf) in ("", identity(own))

    def rank(gguf: GGUFName) -> tuple[bool, ...]:
        is_certain = _is_certain(gguf)
        quantization = quantization_in(gguf.name)
        return not is_certain, not identity(gguf), quantization != quantization_in(own.name), quantization != "q80"

    return sorted(filter(is_head, ggufs_in(files)), key=rank)[:_MOST_CANDIDATES]


def _listing(folder: Path, inner: str) -> list[str]:
    with suppress(OSError):  # Most models have no such folder.
        return [f"{inner}/{file}" if inner else file for file in os.listdir(folder / inner)]
    return []

"""The models in Hugging Face's cache, under the hub ids that load them. Datasets and spaces are never looked at."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from infer.checkpoints import hub
from infer.checkpoints.gguf_names import GGUFName, choose_gguf, ggufs_in, models_among, quantization_in
from infer.checkpoints.heads import heads_among
from infer.checkpoints.hub import HubId
from infer.checkpoints.hub_cache import COMMIT, MAIN, Snapshot, cache_folder, cached_repos
from infer.checkpoints.hub_download import partial_files
from infer.checkpoints.hub_removal import remove_files
from infer.checkpoints.huggingface import CONFIG, INDEX, WEIGHTS
from infer.checkpoints.sources import parse_hub_id
from infer.errors import InferError
from infer.library.library import HUB
from infer.model_stores import LibraryModel

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".msgpack", ".npz", INDEX)


class HubStore:
    """Each quantisation of a repository is a model of its own, and all its other files together are one more."""

    name = HUB

    def models(self) -> Iterator[LibraryModel]:
        for repo in cached_repos():
            with suppress(OSError):  # Another program may be deleting it, or it may be another user's.
                yield from [_model_of(copies) for copies in _copies_by_name(repo).values()]

    def remove(self, model: LibraryModel) -> int:
        repo = re.split("[@:]", model.name)[0]
        others = _copies_by_name(repo)
        copies = others.pop(model.name, [])
        kept = {path for each in others.values() for copy in each for path in copy.paths}
        return remove_files(repo, {path for copy in copies for path in copy.paths} - kept)


def find_download(text: str, stored: Iterable[LibraryModel]) -> LibraryModel | None:
    """The stored model that a hub id would load, however its tag is spelt."""
    wanted = parse_hub_id(text)
    if wanted is None or not cache_folder(wanted.repo).is_dir():
        return None
    for name, (copy, *_) in _copies_by_name(wanted.repo).items():
        if wanted.revision in (*copy.revisions, copy.snapshot.commit) and copy.answers_to(wanted.tag):
            return next((model for model in stored if model.store == HUB and model.name == name), None)
    return None


@dataclass(frozen=True)
class _Copy:
    """One model in one snapshot. Some of its files may be partly downloaded."""

    snapshot: Snapshot
    revisions: list[str]
    listing: Collection[str]
    """The files of the commit if they are known, and otherwise those that are here."""
    gguf: GGUFName | None
    paths: list[Path]
    """Its files, with those that it shares with others: a vision tower or a multi-token head."""

    @property
    def hub_id(self) -> HubId:
        return HubId(self.snapshot.repo, self._tag(self.gguf) if self.gguf else None, self.revisions[0])

    def answers_to(self, tag: str | None) -> bool:
        """Whether a load of the repository with a tag, or with none, takes this model."""
        has_safetensors = CONFIG in self.listing and (WEIGHTS in self.listing or INDEX in self.listing)
        if self.gguf is None or (tag is None and has_safetensors):
            return tag is None and self.gguf is None
        try:
            return choose_gguf(self.snapshot.repo, self.listing, tag).name == self.gguf.name
        except InferError:
            return False

    @property
    def is_complete(self) -> bool:
        if self.gguf:
            return all(map(self.snapshot.has, self.gguf.files))
        has_listing = self.snapshot.saved_listing() is not None
        is_partial = any(not path.is_relative_to(self.snapshot.folder) for path in self.paths)
        return hub.is_complete(self.snapshot, self.listing) if has_listing else not is_partial

    def _tag(self, gguf: GGUFName) -> str:
        """The shortest ending of the file's name that states its quantisation and means this file."""
        starts = [separator.end() for separator in re.finditer(r"[-_./]", gguf.name)]
        endings = [gguf.name[start:] for start in reversed(starts)]
        return next((tag for tag in endings if quantization_in(tag) and self.answers_to(tag)), gguf.name)


def _copies_by_name(repo: str) -> dict[str, list[_Copy]]:
    """A name has several copies once its model has been updated. The one that counts comes first."""
    copies: dict[str, list[_Copy]] = {}
    partial = partial_files(repo)
    for snapshot, revisions in _snapshots(repo, is_unfinished=bool(partial)):
        for copy in _copies_in(snapshot, revisions, partial):
            copies.setdefault(str(copy.hub_id), []).append(copy)
        partial = {}
    return {name: sorted(each, key=lambda copy: not copy.is_complete) for name, each in copies.items()}


def _snapshots(repo: str, *, is_unfinished: bool) -> list[tuple[Snapshot, list[str]]]:
    """Each snapshot with the revisions that stand for it: first those that have a ref, and then the latest.

    A repository that knows only `main` has no ref for its earlier commits, nor for one whose download is unfinished.
    """
    refs = cache_folder(repo) / "refs"
    names = [ref.relative_to(refs).as_posix() for ref in refs.rglob("*") if ref.is_file()]
    names.sort(key=lambda name: (name != MAIN, bool(COMMIT.fullmatch(name)), name))
    is_all_main = names == [MAIN] or (is_unfinished and not names)
    folders = [folder for folder in cache_folder(repo).glob("snapshots/*") if COMMIT.fullmatch(folder.name)]
    snapshots = [Snapshot(repo, folder.name) for folder in sorted(folders, key=os.path.getmtime, reverse=True)]
    named = {each: [name for name in names if Snapshot.cached(repo, name) == each] for each in snapshots}
    snapshots.sort(key=lambda each: not named[each])
    return [(each, named[each] or [MAIN if is_all_main else each.commit]) for each in snapshots]


def _copies_in(snapshot: Snapshot, revisions: list[str], partial: dict[str, list[Path]]) -> Iterator[_Copy]:
    saved_listing = snapshot.saved_listing()
    files = set(filter(str.isprintable, snapshot.downloaded_files()))
    if saved_listing:  # Any other file is the user's own, such as a converter's output, and cannot be downloaded again.
        files.intersection_update(saved_listing)
    paths = {file: [snapshot.folder / file] for file in sorted(files)}
    for file, pieces in partial.items():
        paths.setdefault(file, []).extend(pieces)
    listing = saved_listing or list(paths)
    here = [each for each in ggufs_in(listing) if not paths.keys().isdisjoint(each.files)]
    models = models_among(ggufs_in(listing), home=snapshot.repo.partition("/")[2])
    others = [each for each in here if each not in models]
    companions = {model: _companions_of(model, others) for model in here if model in models}
    shared = {each for group in companions.values() for each in group}
    claimed = {file for gguf in here for file in gguf.files}
    # Notes and settings beside GGUF files are no model, and go with the last of them.
    rest = [file for file in paths if file not in claimed]
    has_weights = not here or any(file.endswith(_WEIGHT_SUFFIXES) for file in rest)
    for gguf in here:
        if gguf not in shared:
            own = [file for each in (gguf, *companions.get(gguf, ())) for file in each.files]
            own += () if has_weights else rest
            yield _Copy(snapshot, revisions, listing, gguf, [path for file in own for path in paths.get(file, ())])
    if rest and has_weights:
        yield _Copy(snapshot, revisions, listing, None, [path for file in rest for path in paths[file]])


def _companions_of(model: GGUFName, others: list[GGUFName]) -> list[GGUFName]:
    heads = heads_among((file for each in others for file in each.files), model.files[0])
    return [each for each in others if each.is_tower or each in heads]


def _model_of(copies: list[_Copy]) -> LibraryModel:
    copy = copies[0]
    hub_id = copy.hub_id
    blobs = {path.resolve(): path.stat() for each in copies for path in each.paths if path.exists()}
    # A blob is named after its hash. Where the cache has no links, a file's size and time stand in for that.
    own = [path.resolve() for path in sorted(copy.paths) if path.exists()]
    contents = [(blob.name, blobs[blob].st_size, "blobs" in blob.parts or blobs[blob].st_mtime_ns) for blob in own]
    tags = [hub_id.tag, *([None] if copy.gguf and copy.answers_to(None) else [])]
    ids = [str(replace(hub_id, tag=tag, revision=revision)) for revision in copy.revisions for tag in tags]
    return LibraryModel(
        name=str(hub_id),
        source=str(copy.snapshot.folder / copy.gguf.files[0] if copy.gguf else copy.snapshot.folder),
        store=HUB,
        nbytes=sum(status.st_size for status in blobs.values()),
        modified=datetime.fromtimestamp(max((status.st_mtime for status in blobs.values()), default=0), UTC),
        digest=hashlib.sha256(repr(contents).encode()).hexdigest(),
        aliases=(*ids[1:], *(f"hf.co/{each}" for each in ids)),
        problem=None if copy.is_complete else f"{hub_id} is not completely downloaded. Run `infer pull {hub_id}`.",
    )

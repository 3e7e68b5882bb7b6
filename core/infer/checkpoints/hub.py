"""Models on the Hugging Face hub: which files they need, their download, and their reuse without the network."""

from __future__ import annotations

import logging
import os
import re
from collections import UserDict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from infer.checkpoints import huggingface
from infer.checkpoints.adapters import (
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    IsAdapter,
    refuse_adapter_files,
    refuse_pickled_adapter,
    spare_safetensors,
)
from infer.checkpoints.gguf_names import choose_gguf, ggufs_in, models_among, refuse_cut_files
from infer.checkpoints.hub_cache import COMMIT, MAIN, Snapshot, cache_folder, explained, look_up
from infer.checkpoints.hub_download import download, is_pulling
from infer.checkpoints.huggingface import CONFIG, INDEX, TOKENIZER_FILES, WEIGHTS
from infer.checkpoints.previews import Preview
from infer.errors import InferError

log = logging.getLogger("infer")

_Get = Callable[[str], Path]
"""Gives the path of one of a snapshot's files, perhaps after downloading it."""


@dataclass(frozen=True)
class HubId:
    """A model on the hub, which is written `org/repo@revision:tag`."""

    repo: str
    tag: str | None = None
    """Which of the repository's GGUF models."""
    revision: str = MAIN
    """A branch, a Git tag or a commit."""

    @property
    def repo_at_revision(self) -> str:
        return self.repo if self.revision == MAIN else f"{self.repo}@{self.revision}"

    def __str__(self) -> str:
        return f"{self.repo_at_revision}:{self.tag}" if self.tag else self.repo_at_revision


def fetch(
    repo: str, tag: str | None = None, revision: str = MAIN, *, weights: bool = True, preview: Preview | None = None
) -> Path:
    """The model's folder or first GGUF file in the hub's cache, after downloading whatever it lacks.

    The `preview` may refuse the model before any of its weights are downloaded.
    """
    return _fetch(_RequiredFiles(HubId(repo, tag, revision), weights), preview)


def fetch_adapter(adapter: HubId) -> Path:
    """As `fetch`, for PEFT's folder or a GGUF adapter."""
    return _fetch(_AdapterFiles(adapter, weights=True), None)


def _fetch(required: _RequiredFiles, preview: Preview | None) -> Path:
    repo = required.model.repo
    revision = required.model.revision
    cached = Snapshot.cached(repo, revision)
    saved = cached.saved_listing() if cached else None
    path = required.complete_copy(cached, saved) if cached and saved else None
    updates = is_pulling() and not COMMIT.fullmatch(revision)
    if path and not updates:
        return path
    try:
        snapshot, listing = look_up(repo, revision, required.model.repo_at_revision)
    except InferError:
        path = _use_offline(required, cached, saved) if cached else None
        if path:
            return path
        raise
    may_be_complete = not saved and not updates and cached != snapshot
    path = _use_older_commit(required, cached) if cached and may_be_complete else None
    if path is None:
        path = required.gather(snapshot, listing, partial(download, snapshot), preview)
        if snapshot != cached or not saved:
            snapshot.record(revision, listing)
    return path


def is_complete(snapshot: Snapshot, listing: Collection[str]) -> bool:
    """Whether the cache has all the files of a commit's model, or of its adapter."""
    model = HubId(snapshot.repo, revision=snapshot.commit)
    required = _AdapterFiles if PEFT_CONFIG in listing and CONFIG not in listing else _RequiredFiles
    with suppress(IsAdapter):
        return required(model, weights=True).complete_copy(snapshot, listing) is not None
    return True


def origin_of(repo: str, file: Path) -> tuple[Snapshot, str]:
    """The snapshot that a path from `fetch` lies in, and the file's name in the repository."""
    commit, *name = file.relative_to(cache_folder(repo) / "snapshots").parts
    return Snapshot(repo, commit), "/".join(name)


class PublishedHashes(UserDict[str, str]):
    """The hub's hash of each file in a repository: its SHA-256 or, for a file outside LFS, Git's SHA-1."""

    def __init__(self, repo: str, revision: str = MAIN) -> None:
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise InferError(f"the hashes of {repo} are on the hub, and HF_HUB_OFFLINE is set. Unset it.")
        self._snapshot, listing = look_up(repo, revision, f"the hashes of {repo}")
        super().__init__({file: digest or "" for file, digest in listing.items()})

    def __getitem__(self, file: str) -> str:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        repo = self._snapshot.repo
        listed = self.data[file]
        with explained(f"the hash of {file} of {repo}"):
            # Mirrors list no hashes, but give each as its file's ETag.
            digest = listed or get_hf_file_metadata(hf_hub_url(repo, file, revision=self._snapshot.commit)).etag
            if not digest or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", digest):
                raise ValueError("it gives no valid hash")
        return digest


def cached_copy(model: HubId) -> tuple[Path, PublishedHashes, list[str]]:
    """A downloaded model's folder, the hub's hashes at its commit, and the files that the model needs."""
    absent = InferError(f"{model} has not been downloaded, so there is nothing to check. Load it first.")
    cached = Snapshot.cached(model.repo, model.revision)
    if not cached or not cached.folder.is_dir():
        raise absent
    hashes = PublishedHashes(model.repo, cached.commit)
    needed = []

    def note(file: str) -> Path:
        needed.append(file)
        return cached.path_of(file)

    _RequiredFiles(model, weights=True).gather(cached, hashes, note)
    if not any(os.path.lexists(cached.folder / file) for file in needed):
        raise absent
    return cached.folder, hashes, needed


@dataclass(frozen=True)
class _RequiredFiles:
    """Works out from a listing which files a model needs. Without `weights`, those of its settings and tokenizer."""

    model: HubId
    weights: bool

    def complete_copy(self, snapshot: Snapshot, files: Collection[str]) -> Path | None:
        """The model's path, if the cache has all of it."""
        try:
            return self.gather(snapshot, files, snapshot.require)
        except IsAdapter:
            raise
        except InferError:
            return None

    def gather(self, snapshot: Snapshot, files: Collection[str], get: _Get, preview: Preview | None = None) -> Path:
        """Call `get` on each file that is needed, and give the path to open."""
        has_safetensors = CONFIG in files and (WEIGHTS in files or INDEX in files)
        if self.model.tag or (not has_safetensors and models_among(ggufs_in(files))):
            return self._gather_gguf(snapshot, files, get, preview)
        if self.weights:
            self._check_listing(files)
        self._gather_folder(snapshot, files, get, preview)
        return snapshot.folder

    def _gather_gguf(self, snapshot: Snapshot, files: Collection[str], get: _Get, preview: Preview | None) -> Path:
        shards = choose_gguf(self.model.repo_at_revision, files, self.model.tag).files
        if not self.weights:
            return get(shards[0])
        self._check_shards(shards, files)
        if preview and not all(map(snapshot.has, shards)):
            preview.check_gguf(snapshot, shards)
        paths = [get(shard) for shard in shards]
        return paths[0]

    def _check_listing(self, files: Collection[str]) -> None:
        """Refuse a repository whose file names show that it is not a complete model."""
        repo = self.model.repo_at_revision
        refuse_adapter_files(repo, files)
        if WEIGHTS not in files and INDEX not in files:
            refuse_cut_files(repo, files)
            huggingface.refuse_pickles(repo, files)
            raise InferError(f"{repo} has no {WEIGHTS}, {INDEX} or GGUF model. Choose a repository that has.")
        if CONFIG not in files:
            raise InferError(f"{repo} has no {CONFIG}, so it is not a whole language model. Choose another repository.")

    def _check_shards(self, shards: Collection[str], files: Collection[str]) -> None:
        """Refuse a model whose upload is unfinished, before the shards that are there are downloaded."""
        for shard in shards:
            if shard not in files:
                raise InferError(f"{self.model.repo_at_revision} lacks the shard {shard!r}. Choose another model.")

    def _gather_folder(self, snapshot: Snapshot, files: Collection[str], get: _Get, preview: Preview | None) -> None:
        def get_listed(*names: str) -> None:
            for name in names:
                if name in files:
                    get(name)

        templates = [file for file in files if re.fullmatch(r"additional_chat_templates/[^/]+\.jinja", file)]
        vocabulary = () if "tokenizer.json" in files else huggingface.VOCABULARY_FILES
        get_listed(CONFIG, huggingface.GENERATION_CONFIG)
        if not self.weights:
            get_listed(*TOKENIZER_FILES, *vocabulary, *templates)
            return
        get_listed(huggingface.MODULES, *huggingface.EMBEDDING_FILES, *huggingface.PROCESSOR_FILES)
        get_listed(*huggingface.code_files(snapshot.folder))
        modules = [each["path"] for each in huggingface.list_modules(snapshot.folder) if each["path"]]
        get_listed(*(f"{module}/{CONFIG}" for module in modules))
        if preview:
            preview.check_folder(snapshot)
        get_listed(*TOKENIZER_FILES, *vocabulary, *templates)
        shards = [WEIGHTS] if WEIGHTS in files else sorted(set(huggingface.read_index(get(INDEX)).values()))
        self._check_shards(shards, files)
        if preview:
            preview.check_spare_files(snapshot, spare_safetensors(files, shards))
        get_listed(*shards, *(f"{module}/{WEIGHTS}" for module in modules))


class _AdapterFiles(_RequiredFiles):
    """Works out from a listing which files an adapter needs."""

    def gather(self, snapshot: Snapshot, files: Collection[str], get: _Get, preview: Preview | None = None) -> Path:
        repo = self.model.repo_at_revision
        if self.model.tag or PEFT_CONFIG not in files:
            ggufs = ggufs_in(files)
            if not ggufs:
                raise InferError(f"{repo} has no {PEFT_CONFIG} and no GGUF file, so it is not an adapter. Choose one.")
            named = [file for each in ggufs if each.is_adapter for file in each.files]
            return get(choose_gguf(repo, named or files, self.model.tag).files[0])
        refuse_pickled_adapter(repo, files)
        optional = (*TOKENIZER_FILES, huggingface.MODULES, *huggingface.EMBEDDING_FILES)
        for file in (PEFT_CONFIG, PEFT_WEIGHTS, *(file for file in optional if file in files)):
            get(file)
        modules = [each["path"] for each in huggingface.list_modules(snapshot.folder) if each["path"]]
        for file in (f"{module}/{name}" for module in modules for name in (CONFIG, WEIGHTS)):
            if file in files:
                get(file)
        return snapshot.folder


def _use_older_commit(required: _RequiredFiles, cached: Snapshot) -> Path | None:
    """A copy with no saved listing may be complete at its own commit, whatever has been published since."""
    if not cached.folder.is_dir():
        return None
    try:
        _, listing = look_up(cached.repo, cached.commit, cached.repo)
    except InferError:  # Publishers rewrite their history.
        return None
    path = required.complete_copy(cached, listing)
    if path:
        cached.record(required.model.revision, listing)
    return path


def _use_offline(required: _RequiredFiles, cached: Snapshot, listing: Collection[str] | None) -> Path | None:
    """Without the hub, an earlier commit of `main` will do, and the downloaded files stand in for a missing listing."""
    earlier = cached.earlier() if required.model.revision == MAIN else []
    for snapshot in (cached, *earlier):
        path = required.complete_copy(snapshot, listing or snapshot.downloaded_files())
        if path:
            log.warning("could not check %s with the hub, so using %s as it is.", required.model.repo_at_revision, path)
            return path
    return None

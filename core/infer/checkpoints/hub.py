"""Models on the Hugging Face hub: which files they need, their download, and their reuse.

The hub's cache shows which files have arrived, but not which exist, so we keep the repository's listing beside it. A
later load then knows that its copy is complete without the network, and without the client, which is slow to import.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from infer.checkpoints.files import read_json
from infer.checkpoints.gguf import group_models, projectors_for
from infer.checkpoints.hub_errors import explained
from infer.checkpoints.huggingface import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MODULES,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    WEIGHTS,
    read_index,
    read_modules,
    refuse_pickles,
)
from infer.errors import InferError

log = logging.getLogger("infer")

DEFAULT_TAG = "Q4_K_M"

_COMMIT = re.compile(r"[0-9a-f]{40}")
_Gather = Callable[["_Snapshot", Sequence[str], Callable[[str], Path]], Path]


def fetch(repo: str, tag: str | None = None, *, weights: bool = True) -> Path:
    """The model's folder or first GGUF file in the hub's cache, after downloading whatever it lacks."""
    return _fetch(repo, partial(_gather, tag=tag, weights=weights))


def fetch_projector(repo: str, model: str) -> Path:
    """The vision tower that goes with one of a repository's GGUF models."""

    def gather(snapshot: _Snapshot, files: Sequence[str], get: Callable[[str], Path]) -> Path:
        if not (projectors := projectors_for(model, files)):
            raise InferError(f"{repo} has no mmproj file, which images need. Name one with --mmproj.")
        return get(projectors[0])

    return _fetch(repo, gather)


class PublishedHashes(Mapping[str, str]):
    """Each file's SHA-256 or, if Git holds the file itself, its SHA-1 there. By default of the newest commit."""

    def __init__(self, repo: str, commit: str | None = None) -> None:
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise InferError(f"the hashes of {repo} are on the hub, and HF_HUB_OFFLINE is set. Unset it.")
        self._snapshot, self._listed = _look_up(repo, commit, hashes=True)

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)

    def __contains__(self, file: object) -> bool:
        return file in self._listed

    def __getitem__(self, file: str) -> str:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        repo, listed = self._snapshot.repo, self._listed[file]
        with explained(f"the hash of {file} of {repo}"):
            # Mirrors list no hashes, but give each as its file's ETag.
            digest = listed or get_hf_file_metadata(hf_hub_url(repo, file, revision=self._snapshot.commit)).etag
            if not digest or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", digest):
                raise ValueError("it gives no valid hash")
        return digest


def cached_copy(repo: str, tag: str | None) -> tuple[Path, PublishedHashes, list[str]]:
    """A downloaded model's folder, the hub's hashes at its commit, and the files that the model needs."""
    absent = InferError(
        f"{repo}{f':{tag}' if tag else ''} has not been downloaded, so there is nothing to check. Load it first."
    )
    if not (cached := _Snapshot.current(repo)):
        raise absent
    hashes, needed = PublishedHashes(repo, cached.commit), list[str]()

    def note(file: str) -> Path:
        needed.append(file)
        return cached.place(file)

    _gather(cached, list(hashes), note, tag, weights=True)
    if not any(os.path.lexists(cached.folder / file) for file in needed):
        raise absent
    return cached.folder, hashes, needed


def _fetch(repo: str, gather: _Gather) -> Path:
    cached = _Snapshot.current(repo)
    listing = cached.saved_listing() if cached else None
    if cached and listing:
        with contextlib.suppress(InferError):
            return gather(cached, listing, cached.require)
    try:
        snapshot, files = _look_up(repo)
    except InferError:
        if cached and (path := _use_unchecked(cached, listing, gather)):
            return path
        raise
    path = gather(snapshot, list(files), snapshot.download)
    snapshot.make_current(list(files))
    return path


def _use_unchecked(cached: _Snapshot, listing: Sequence[str] | None, gather: _Gather) -> Path | None:
    """Without the hub, a copy from another commit will do. One that has no listing is judged by its own files."""
    for snapshot in (cached, *cached.others()):
        files = listing or [file.relative_to(snapshot.folder).as_posix() for file in snapshot.folder.rglob("*")]
        with contextlib.suppress(InferError):
            path = gather(snapshot, files, snapshot.require)
            log.warning("could not check %s with the hub, so using %s as it is.", cached.repo, path)
            return path
    return None


def _gather(
    snapshot: _Snapshot, files: Sequence[str], get: Callable[[str], Path], tag: str | None, weights: bool
) -> Path:
    """Call `get` on each of a repository's files that the model needs."""
    repo, models = snapshot.repo, group_models(files)
    has_safetensors = WEIGHTS in files or INDEX in files
    if tag or (models and not has_safetensors):
        first, *rest = _choose_gguf(repo, models, tag)
        path = get(first)
        for shard in rest if weights else ():
            get(shard)
        return path

    if weights and not has_safetensors:
        refuse_pickles(repo, files)
        raise InferError(f"{repo} has no {WEIGHTS}, {INDEX} or GGUF model. Choose a repository that has.")
    if weights and CONFIG not in files:
        raise InferError(f"{repo} has no {CONFIG}, so it is not a whole language model. Choose another repository.")
    for file in files:
        if file in (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES) or file.startswith("additional_chat_templates/"):
            get(file)
    if weights:
        for shard in [WEIGHTS] if WEIGHTS in files else sorted(set(read_index(get(INDEX)).values())):
            get(shard)
        for file in {MODULES, *PROCESSOR_FILES}.intersection(files):
            get(file)
        folders = [module["path"] for module in read_modules(snapshot.folder, configs=False) if module["path"]]
        for file in {f"{folder}/{name}" for folder in folders for name in (CONFIG, WEIGHTS)}.intersection(files):
            get(file)
    return snapshot.folder


def _choose_gguf(repo: str, models: Mapping[str, list[str]], tag: str | None) -> list[str]:
    """The shards of the model that has the tag as its whole name or, failing that, as whole words in its name."""
    if not models:
        raise InferError(
            f"{repo} has no GGUF model, so :{tag} selects nothing. Leave it out, or give a GGUF repository."
        )
    if not tag and len(models) == 1:
        return next(iter(models.values()))
    wanted = tag or DEFAULT_TAG
    word = re.escape(wanted.lower().removesuffix(".gguf"))
    # An underscore does not end a word, or Q4_K would be found in Q4_K_M.
    for pattern in (rf"(^|/){word}$", rf"(^|[-._/]){word}($|[-./])"):
        if matches := [name for name in models if re.search(pattern, name.lower())]:
            break
    if len(matches) == 1:
        return models[matches[0]]
    choices = ", ".join(name.rpartition("/")[2] for name in matches or models)
    raise InferError(
        f"{repo} has {len(matches) or 'no'} GGUF models tagged {wanted}. "
        f"Write {repo}:TAG, where TAG is one of these or its ending: {choices}."
    )


@dataclass(frozen=True)
class _Snapshot:
    """One commit of a repository, in the hub's own cache layout, so that other programs share its files."""

    repo: str
    commit: str

    @classmethod
    def current(cls, repo: str) -> _Snapshot | None:
        try:
            commit = (cache_folder(repo) / "refs" / "main").read_text().strip()
        except (OSError, ValueError):
            return None
        return cls(repo, commit) if _COMMIT.fullmatch(commit) else None

    @property
    def folder(self) -> Path:
        return cache_folder(self.repo) / "snapshots" / self.commit

    def others(self) -> list[_Snapshot]:
        """The latest download first."""
        folders = [folder for folder in self.folder.parent.glob("*") if folder.is_dir() and folder != self.folder]
        return [_Snapshot(self.repo, folder.name) for folder in sorted(folders, key=os.path.getmtime, reverse=True)]

    def saved_listing(self) -> list[str] | None:
        with contextlib.suppress(InferError):
            match read_json(cache_folder(self.repo) / "infer-listing.json"):
                case {"commit": self.commit, "files": [*files]}:
                    return [str(file) for file in files]
        return None

    def make_current(self, files: Sequence[str]) -> None:
        root = cache_folder(self.repo)
        records = {"infer-listing.json": json.dumps({"commit": self.commit, "files": files}), "refs/main": self.commit}
        try:
            (root / "refs").mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                for name, text in records.items():
                    draft = Path(scratch) / "draft"
                    draft.write_text(text)
                    draft.replace(root / name)
        except OSError as error:
            log.warning("cannot write to %s (%s), so the next load asks the hub again.", root, error.strerror)

    def place(self, file: str) -> Path:
        """Where a file goes. Its name comes from the repository, and the client's progress bar shows it as it is."""
        if not file.isprintable() or re.search(r"(^|/)(\.\.)?(/|$)|[\\:]", file):
            raise InferError(f"{self.repo} names the file {file!r}, which is not a valid name. Choose another model.")
        return self.folder / file

    def require(self, file: str) -> Path:
        if not os.path.isfile(path := self.place(file)):
            raise InferError(f"{file} of {self.repo} is not in the cache. Download it.")
        return path

    def download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        self.place(file)
        with explained(f"{file} of {self.repo}"):
            return Path(hf_hub_download(self.repo, file, revision=self.commit))


def cache_folder(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"


def _look_up(repo: str, commit: str | None = None, *, hashes: bool = False) -> tuple[_Snapshot, dict[str, str | None]]:
    """A commit of the repository, by default the newest, and its files, with the hashes that the listing has."""
    from huggingface_hub import HfApi, constants

    with explained(f"the hashes of {repo}" if hashes else repo):
        info = HfApi().model_info(repo, revision=commit, files_metadata=hashes, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        files = {file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id for file in info.siblings or ()}
        if not _COMMIT.fullmatch(info.sha or ""):
            raise ValueError("its listing is not valid")
    return _Snapshot(repo, str(info.sha)), files

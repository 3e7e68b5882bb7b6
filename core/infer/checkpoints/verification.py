"""Which files make up a model, and what their hashes should be. No header is read, so a damaged file is no obstacle."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from infer.checkpoints import hub
from infer.checkpoints.gguf import group_models
from infer.checkpoints.hub import HubId
from infer.checkpoints.huggingface import CONFIG, INDEX, TOKENIZER_FILES, WEIGHTS, read_index
from infer.checkpoints.manifest import is_manifest, read_manifest
from infer.checkpoints.sources import parse_hub_id, parse_source
from infer.errors import InferError, UsageError

_GIT_HASH_DIGITS = 40
"""The hub knows small files by Git's SHA-1, and the others by SHA-256."""


@dataclass(frozen=True)
class Expected:
    """One file of a model, with the hash that it should have if its manifest or repository gives one."""

    path: Path
    digest: str | None

    def status(self) -> Literal["ok", "changed", "missing", "unlisted"]:
        if not self.path.is_file():
            return "missing"
        if self.digest is None:
            return "unlisted"
        try:
            with self.path.open("rb") as file:
                is_blob = len(self.digest) == _GIT_HASH_DIGITS
                start = hashlib.sha1(b"blob %d\0" % os.fstat(file.fileno()).st_size) if is_blob else hashlib.sha256()
                return "ok" if hashlib.file_digest(file, lambda: start).hexdigest() == self.digest else "changed"
        except OSError as error:
            raise _unreadable(self.path, error) from error


def expected_of(source: str, repo: str | None = None) -> tuple[str, list[Expected]]:
    """The origin of the hashes, and the files to check. A local model is checked against `repo`, if one is given."""
    try:
        given = Path(source).expanduser() if source.strip() else Path()
        # A model that was split has no file of its own name, but has a manifest.
        manifest = given if given.exists() else Path(f"{given}.sha256")
        if repo is None and is_manifest(manifest):
            return _all_in(manifest)
        model = parse_source(source)
        if isinstance(model, HubId):
            if repo is not None:
                raise UsageError(f"{source} is checked against its own repository. Leave out --hub.")
            return _in_cache(model)
        return _by_manifest(model) if repo is None else _by_hub(model, repo)
    except OSError as error:
        raise _unreadable(source, error) from error


def _all_in(manifest: Path) -> tuple[str, list[Expected]]:
    hashes = read_manifest(manifest)
    if not hashes:
        raise _empty(manifest)
    for name in hashes:
        if not _is_inside(name):
            raise InferError(f"{manifest} lists {name}, which is outside its folder. Name the model itself.")
    return str(manifest), _expected(manifest.parent, hashes, hashes)


def _in_cache(model: HubId) -> tuple[str, list[Expected]]:
    folder, hashes, needed = hub.cached_copy(model)
    others = _other_models(hashes, needed)
    present = [name for name in hashes if (folder / name).exists() and name not in others]
    return f"the hub's {model.repo_at_revision}", _expected(folder, [*needed, *present], hashes)


def _by_hub(model: Path, repo: str) -> tuple[str, list[Expected]]:
    published = parse_hub_id(repo)
    if published is None or published.tag:
        raise UsageError(f"{repo!r} does not name a repository. Give --hub as ORG/REPO or ORG/REPO@REVISION.")
    folder, needed = _parts(model)
    hashes = hub.PublishedHashes(published.repo, published.revision)
    theirs = {name: name for name in hashes}
    if model.is_dir():
        needed += [name for name in hashes if (folder / name).is_file()]
    else:  # A repository may keep it in a subfolder.
        theirs = {PurePosixPath(name).name: name for name in hashes} | theirs
    for name in needed:
        if name not in theirs:
            raise InferError(f"{repo} has no file named {name}. Check the repository, and keep its files' names.")
    return f"the hub's {repo}", [Expected(folder / name, hashes[theirs[name]]) for name in dict.fromkeys(needed)]


def _by_manifest(model: Path) -> tuple[str, list[Expected]]:
    folder, needed = _parts(model)
    # Those that are named after the model come first.
    manifests = sorted(filter(is_manifest, folder.iterdir()), key=lambda path: (not _is_named(path, model), path))
    if model.is_dir() and not any((model / name).exists() for name in needed):
        if len(manifests) != 1:
            raise InferError(f"{model} holds no model. Name a model, or a manifest.")
        return _all_in(manifests[0])  # Its files are gone.
    faults = []
    for manifest in manifests:
        try:
            hashes = read_manifest(manifest)
        except InferError as error:
            if _is_named(manifest, model):
                raise
            faults.append(error)
            continue
        if not hashes.keys().isdisjoint(needed):
            is_shared = model.is_file() and _other_models(hashes, needed)
            more = [] if is_shared else [name for name in hashes if _is_inside(name)]
            return str(manifest), _expected(folder, [*needed, *more], hashes)
        if _is_named(manifest, model):
            faults.insert(0, _of_another(manifest, next(iter(hashes)), needed[0]) if hashes else _empty(manifest))
    if model.is_symlink():
        with suppress(InferError):
            return _by_manifest(model.resolve())
    if faults:
        raise faults[0]
    raise InferError(
        f"no manifest in {folder} (*.sha256 or SHA256SUMS) lists {needed[0]}. "
        "Put the model's there, or name the repository that it came from with --hub ORG/REPO."
    )


def _parts(model: Path) -> tuple[Path, list[str]]:
    """A model's folder, and the files there that it is loaded from."""
    if not model.is_dir():
        return model.parent, next(iter(group_models([model.name]).values()), [model.name])
    is_sharded = (model / INDEX).exists() and not (model / WEIGHTS).exists()
    weights = [*sorted(set(read_index(model / INDEX).values())), INDEX] if is_sharded else [WEIGHTS]
    return model, [*weights, CONFIG, *(name for name in TOKENIZER_FILES if (model / name).exists())]


def _expected(folder: Path, names: Collection[str], hashes: Mapping[str, str]) -> list[Expected]:
    return [Expected(folder / name, hashes.get(name)) for name in dict.fromkeys(names)]


def _other_models(files: Collection[str], own: Collection[str]) -> set[str]:
    return {shard for shards in group_models(files).values() for shard in shards}.difference(own)


def _is_named(manifest: Path, model: Path) -> bool:
    return any(manifest.stem in (stem, stem + model.suffix) for stem in group_models([model.name]))


def _is_inside(name: str) -> bool:
    return not (Path(name).is_absolute() or ".." in Path(name).parts)


def _empty(manifest: Path) -> InferError:
    return InferError(f"{manifest} lists no files. Use the manifest that came with the model.")


def _of_another(manifest: Path, listed: str, wanted: str) -> InferError:
    return InferError(
        f"{manifest} lists {listed}, and not {wanted}. "
        "If the model was renamed, change its name there too. If not, use the manifest that came with it."
    )


def _unreadable(path: object, error: OSError) -> InferError:
    return InferError(f"cannot read {error.filename or path}: {error.strerror}. Check its permissions and its disk.")

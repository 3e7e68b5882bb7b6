"""Which `mmproj` file holds a GGUF model's vision tower.

Every fine-tune of a model has a tower of the same shape, so only names can tell whose it is: the file's, and the one in
its metadata. Publishers and users change either of them, so one that agrees with the model's is enough,
unless the file is named after another model.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

from infer.checkpoints import hub
from infer.checkpoints.base import Checkpoint
from infer.checkpoints.gguf import GGUFReader
from infer.checkpoints.gguf_names import GGUFName, ggufs_in, identity_of, models_among, quantization_in, words_of
from infer.checkpoints.hub import HubId
from infer.checkpoints.hub_cache import repo_of
from infer.checkpoints.sources import Source, parse_source
from infer.errors import InferError

_PUBLISHER = re.compile(r"^[^\W_][\w-]*?[_/](?=[a-z])", re.IGNORECASE)
"""Some publishers put the original's owner in front, as in `Qwen_Qwen3-VL-4B`."""
_NO_NAME = re.compile(r"[0-9a-f]{40}|vision|clip")
"""The converter names a model after its folder, which in the hub's cache is a commit."""


@dataclass(frozen=True)
class TowerCandidate:
    """A file that may hold a model's vision tower."""

    source: Source
    belongs: Callable[[Checkpoint], bool]
    """Says whether the opened file may be taken for the model's tower."""


def towers_for(source: Source, model: Checkpoint) -> list[TowerCandidate]:
    """The towers in the folder or the repository of the GGUF model that a source led to, the likeliest first."""
    origin = parse_source(source)
    try:
        if isinstance(origin, HubId):
            return _on_hub(origin.repo, model, may_download=True)
        repo = repo_of(model.path)
        return _on_hub(repo, model, may_download=False) if repo else _on_disk(model)
    except OSError as error:
        raise InferError(
            f"cannot look for a vision tower in {error.filename}: {error.strerror}. Name one with --mmproj."
        ) from error


def _on_disk(model: Checkpoint) -> list[TowerCandidate]:
    folder = model.path.absolute().parent
    files = os.listdir(folder)
    name = model.path.name
    if quantization_in(folder.name) and not identity_of(folder.name):  # A repository with a folder per quantisation.
        name = f"{folder.name}/{name}"
        files = [*os.listdir(folder.parent), *(f"{folder.name}/{file}" for file in files)]
        folder = folder.parent
    ggufs = ggufs_in(files)
    own = _entry_of(name)
    names = _names_of(own, model)

    def belongs(tower: GGUFName, opened: Checkpoint) -> bool:
        if _is_named_after_another(tower, own, ggufs):
            return False
        tower_names = _names_of(tower, opened)
        if _exact_identities(tower_names) & _exact_identities(names):
            return True
        if _agree(tower_names, names) and not _state_two_models(opened, model):
            return True
        if names and not _exact_identities(tower_names) <= _prefix_identities(names):
            return False
        # A base model's tower, or one with no name to compare, is taken only where the model has no rival.
        return all(_agree(names, other) for other in _names_of_neighbours(folder, ggufs, own, model.architecture))

    return [TowerCandidate(folder / each.files[0], partial(belongs, each)) for each in _ranked(ggufs, own)]


def _on_hub(repo: str, model: Checkpoint, *, may_download: bool) -> list[TowerCandidate]:
    """The tower comes from the model's own commit. Being published there is evidence too, so its name matters less."""
    snapshot, name = hub.origin_of(repo, model.path)
    ggufs = ggufs_in(snapshot.saved_listing() or snapshot.downloaded_files())
    own = _entry_of(name)
    names = [*_names_of(own, model), repo.partition("/")[2]]
    others = [each for each in models_among(ggufs) if each.name != own.name]

    def is_anothers(tower: GGUFName) -> bool:
        is_apart = bool(tower.folder) and not name.startswith(f"{tower.folder}/") and bool(identity_of(tower.folder))
        if is_apart and any(f"{each.folder}/".startswith(f"{tower.folder}/") for each in others):
            return True
        return _is_named_after_another(tower, own, ggufs)

    def belongs(tower: GGUFName, opened: Checkpoint) -> bool:
        if is_anothers(tower):
            return False
        if not _identities(tower.stem):
            is_one_model = all(each.identity in own.identity or own.identity in each.identity for each in others)
            return not _stated_name(opened) or _agree([_stated_name(opened)], names) or is_one_model
        # A fine-tune is often published with the tower of its base model, whose name is a part of its own.
        relatives = [*names, str(model.metadata.get("general.base_model.0.name", ""))]
        identities = {identity_of(each) for each in relatives}
        parts = _exact_identities(_names_of(tower, opened))
        if not _state_two_models(opened, model):
            parts |= {part for each in _names_of(tower, opened) for part in _identities(each)}
        return any(part in identity for part in parts for identity in identities)

    towers = sorted(_ranked(ggufs, own), key=is_anothers)
    if not may_download:
        here = [each for each in towers if snapshot.has(each.files[0])]
        return [TowerCandidate(snapshot.path_of(each.files[0]), partial(belongs, each)) for each in here]
    return [TowerCandidate(str(HubId(repo, each.name, snapshot.commit)), partial(belongs, each)) for each in towers]


def _ranked(ggufs: Sequence[GGUFName], model: GGUFName) -> list[GGUFName]:
    """The towers: first those named after the model, then those named after none. Among equals, a 16-bit one."""

    def sort_key(tower: GGUFName) -> tuple[bool, bool, bool, bool]:
        is_named_alike = _agree([tower.stem], [model.stem])
        has_16_bits = quantization_in(tower.stem) in ("f16", "bf16")
        return not is_named_alike, bool(_identities(tower.stem)), tower.folder != model.folder, not has_16_bits

    return sorted((each for each in ggufs if each.is_tower), key=sort_key)


def _is_named_after_another(tower: GGUFName, own: GGUFName, ggufs: Sequence[GGUFName]) -> bool:
    """The file's name outweighs the one in its metadata, which is often generic or the base model's."""
    stems = [each.stem for each in ggufs if not each.is_tower and not each.is_importance_matrix]
    if tower.identity != own.identity and tower.identity in _exact_identities(stems):
        return True
    return not _agree([tower.stem], [own.stem]) and _agree([tower.stem], stems)


def _names_of_neighbours(
    folder: Path, ggufs: Sequence[GGUFName], own: GGUFName, architecture: str
) -> Iterator[list[str]]:
    """The names of each other model of an architecture in a folder."""
    for other in models_among(ggufs):
        if other.name != own.name:
            with suppress(InferError):  # A file that does not open has no claim to a tower.
                described = GGUFReader().describe(folder / other.files[0])
                if described.architecture == architecture:
                    yield _names_of(other, described)


def _entry_of(file: str) -> GGUFName:
    """Parse the name of a model's file, which need not end in `.gguf`."""
    return next(iter(ggufs_in([file])), GGUFName(file, (file,)))


def _stated_name(checkpoint: Checkpoint) -> str:
    """The name in a file's metadata, unless it says nothing."""
    name = checkpoint.metadata.get("general.name")
    return name if isinstance(name, str) and len(name) < 256 and _identities(name) else ""


def _state_two_models(tower: Checkpoint, model: Checkpoint) -> bool:
    """Whether their metadata names differ. A word in front is then a fine-tune's, and not a publisher's."""
    return len(_exact_identities([_stated_name(tower), _stated_name(model)])) == 2


def _exact_identities(names: Collection[str]) -> set[str]:
    """The models that names stand for, with nothing taken for a publisher but the owner in a hub id."""
    return {identity_of(name.rpartition("/")[2]) for name in names if _identities(name)} - {""}


def _prefix_identities(names: Collection[str]) -> set[str]:
    """The models that the first words of each name stand for."""
    return {start for name in names for start in accumulate(map(identity_of, words_of(name)))}


def _names_of(file: GGUFName, checkpoint: Checkpoint) -> list[str]:
    return [name for name in (file.stem, _stated_name(checkpoint)) if _identities(name)]


def _identities(name: str) -> set[str]:
    """The models that a name may stand for: with what looks like a publisher in front, and without it."""
    identity = identity_of(name)
    if not identity or _NO_NAME.fullmatch(identity):
        return set()
    return {identity, identity_of(_PUBLISHER.sub("", re.sub(r"(?i)^mmproj[-_.]", "", name)))} - {""}


def _agree(names: Collection[str], others: Collection[str]) -> bool:
    """Whether any two stand for one model. Two that differ in their publishers do not."""
    return any(
        identity_of(name) in _identities(other) or identity_of(other) in _identities(name)
        for name in names
        for other in others
    )

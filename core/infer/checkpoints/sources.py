"""From what the user typed to an opened checkpoint."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from infer.checkpoints.adapters import warn_of_adapters
from infer.checkpoints.base import Checkpoint, CheckpointReader
from infer.checkpoints.files import map_file
from infer.checkpoints.gguf_names import ggufs_in, models_among
from infer.checkpoints.huggingface import INDEX, WEIGHTS, read_index, refuse_pickles
from infer.errors import InferError, UsageError
from infer.formats import Format

if TYPE_CHECKING:
    from infer.checkpoints.hub import HubId

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"\w[\w.+-]*(/\w[\w.+-]*)*"
"""A revision names a file in the cache, so no part of it may start with a dot."""
_TAG = r"(?P<tag>[^@:]+)"
_REVISION_FIRST = re.compile(rf"{_REPO}(@(?P<revision>{_REVISION}))?(:{_TAG})?", re.ASCII)
_TAG_FIRST = re.compile(rf"{_REPO}:{_TAG}@(?P<revision>{_REVISION})", re.ASCII)
_HUB_ADDRESS = re.compile(
    rf"(hf://|(https?://)?(www\.)?(huggingface|hf)\.co/){_REPO}"
    r"((@|/tree/|/blob/|/resolve/)(?P<revision>refs/pr/\d+|[\w.+%-]+))?"
    r"(:(?P<tag>[\w.-]+)|/(.*/)?(?P<file>[\w.-]+?)(-\d{5}-of-\d{5})?\.gguf)?"
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin", ".pt", ".pth")
_SOURCES = "a GGUF file, a Hugging Face folder, or a hub id such as org/repo, org/repo:Q4_K_M or org/repo@revision"

Source = str | os.PathLike[str]


def open_checkpoint(
    source: Source,
    readers: Iterable[CheckpointReader],
    formats: Sequence[Format],
    *,
    weights: bool = True,
    check: Callable[[Checkpoint], object] | None = None,
) -> Checkpoint:
    """Open a file, a folder or a hub id. With `weights=False`, only the settings and the tokenizer are wanted.

    Before any weights are downloaded, `check` is shown what is known without them, and may raise to refuse the model.
    """
    try:
        model = parse_source(source)
        if not isinstance(model, Path):
            from infer.checkpoints import hub
            from infer.checkpoints.previews import Preview

            preview = Preview(formats, check) if check else None
            path = hub.fetch(model.repo, model.tag, model.revision, weights=weights, preview=preview)
        else:
            path = model
        try:
            reader = _reader_for(path, readers)
            checkpoint = reader.read(path, formats) if weights else reader.describe(path)
        except InferError as error:
            if not isinstance(model, Path) and "Download" in str(error):  # Another try would find the same copy.
                from infer.checkpoints.hub_cache import cache_folder

                raise InferError(f"{error} For that, first delete {cache_folder(model.repo)}.") from error
            raise
        if weights and checkpoint.architecture != "clip":
            warn_of_adapters(model, _files_near(model, path))
        return checkpoint
    except OSError as error:
        raise InferError(f"cannot read {source}: {error.strerror}. Check the path and its permissions.") from error


def parse_hub_id(text: str) -> HubId | None:
    """Parse `org/repo@revision:tag`, whose two endings are optional and may come in either order."""
    from infer.checkpoints.hub import HubId
    from infer.checkpoints.hub_cache import MAIN

    parts = _REVISION_FIRST.fullmatch(text) or _TAG_FIRST.fullmatch(text)
    return HubId(parts["repo"], parts["tag"], parts["revision"] or MAIN) if parts else None


def parse_source(source: Source) -> Path | HubId:
    """The model's file or folder if it is local, and otherwise its hub id. Nothing is downloaded."""
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"{source!r} does not name a model. Give {_SOURCES}.")
    text = os.fspath(source)
    if not text.strip():
        raise InferError(f"no model was named. Give {_SOURCES}.")
    path = Path(os.path.expanduser(text))
    if path.is_dir():
        return _model_in(path)
    if path.exists():
        return _folder_of(path) if path.suffix == ".safetensors" else path
    from infer.checkpoints.hub import HubId
    from infer.checkpoints.hub_cache import MAIN

    address = _HUB_ADDRESS.match(text)
    if address:
        meant = HubId(address["repo"], address["tag"] or address["file"], unquote(address["revision"] or MAIN))
        raise InferError(f"{text} is a web address. Give the hub id instead: {meant}")
    hub_id = parse_hub_id(text) if isinstance(source, str) else None
    if not hub_id or (not hub_id.tag and text.lower().endswith(_FILE_SUFFIXES)):
        raise InferError(f"no such file or folder: {path}. Give {_SOURCES}, or a name that `infer list` shows.")
    owner = hub_id.repo.partition("/")[0]
    if Path(owner).is_dir():
        raise InferError(
            f"no such file or folder: {path}. Check the path. "
            f"If you meant a model on the hub, run from a place that has no folder named {owner}."
        )
    return hub_id


def _files_near(model: Path | HubId, path: Path) -> list[str]:
    """The files in a model's repository, in its folder's subfolders, or beside its file."""
    if not isinstance(model, Path):
        from infer.checkpoints import hub

        return hub.origin_of(model.repo, path)[0].saved_listing() or []
    found = glob.glob("*/*", root_dir=path) if path.is_dir() else glob.glob("*", root_dir=path.parent)
    return [file.replace(os.sep, "/") for file in found]


def _model_in(folder: Path) -> Path:
    """The folder itself, unless its only weights are GGUF, beside which publishers often leave a `config.json`."""
    files = os.listdir(folder)
    ggufs = ggufs_in(files)
    models = models_among(ggufs, home=folder.absolute().name)
    if not models or WEIGHTS in files or INDEX in files:
        return folder
    # Someone who put an adapter beside a model may expect it to be applied.
    firsts = [each.files[0] for each in ggufs if each in models or each.is_adapter]
    if len(firsts) > 1:
        raise InferError(f"{folder} holds {len(firsts)} GGUF models. Give the path of one: {', '.join(firsts)}.")
    return folder / firsts[0]


def _folder_of(file: Path) -> Path:
    """The folder whose weights a safetensors file is part of. Any other file there would be passed over unseen."""
    single = file.with_name(WEIGHTS)
    index = file.with_name(INDEX)
    is_shard = not single.exists() and (not index.exists() or file.name in read_index(index).values())
    if file != single and not is_shard:
        raise InferError(
            f"{file} is not among the weights of the model in its folder. "
            f"Give the folder, or move the file to another as {WEIGHTS}, with its config and tokenizer."
        )
    return file.parent


def _reader_for(path: Path, readers: Iterable[CheckpointReader]) -> CheckpointReader:
    accepting = [reader for reader in readers if reader.accepts(path)]
    if len(accepting) == 1:
        return accepting[0]
    if accepting:
        names = " and ".join(sorted(reader.name for reader in accepting))
        raise InferError(f"the readers {names} each claim {path}. Uninstall the plugin that you do not want.")
    if path.is_file():
        map_file(path).close()  # This refuses an empty file or a Git LFS pointer by name.
    refuse_pickles(path, os.listdir(path) if path.is_dir() else [path.name])
    raise InferError(f"{path} is not a model. Give {_SOURCES}.")

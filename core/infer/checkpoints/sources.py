"""From what the user typed to an opened checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from infer.checkpoints import hub
from infer.checkpoints.base import Checkpoint, CheckpointReader
from infer.checkpoints.files import map_file
from infer.checkpoints.gguf import group_models, projectors_for
from infer.checkpoints.huggingface import INDEX, WEIGHTS, read_index, refuse_pickles
from infer.errors import InferError, UsageError

if TYPE_CHECKING:
    from infer.formats import Format

_HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(:(?P<tag>[\w.-]+))?", re.ASCII)
_HUB_ADDRESS = re.compile(
    r"(hf://|(https?://)?(www\.)?(huggingface|hf)\.co/)(?P<repo>[\w.-]+/[\w.-]+)"
    r"(:(?P<tag>[\w.-]+)|/(.*/)?(?P<file>[\w.-]+?)(-\d{5}-of-\d{5})?\.gguf)?"
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin", ".pt", ".pth")
_SOURCES = "a GGUF file, a Hugging Face folder, or a hub id such as org/repo or org/repo:Q4_K_M"


class HubId(NamedTuple):
    repo: str
    tag: str | None


def open_checkpoint(
    source: str | os.PathLike[str],
    readers: Iterable[CheckpointReader],
    formats: Sequence[Format],
    *,
    weights: bool = True,
) -> Checkpoint:
    """Open a file, a folder or a hub id. With `weights=False`, only the settings and the tokenizer are wanted."""
    try:
        model = parse_source(source)
        path = hub.fetch(*model, weights=weights) if isinstance(model, HubId) else model
        try:
            reader = _reader_for(path, readers)
            return reader.read(path, formats) if weights else reader.describe(path)
        except InferError as error:
            if isinstance(model, HubId) and "Download" in str(error):  # Another try would find the same copy.
                raise InferError(f"{error} For that, first delete {hub.cache_folder(model.repo)}.") from error
            raise
    except OSError as error:
        raise InferError(f"cannot read {source}: {error.strerror}. Check the path and its permissions.") from error


def find_projectors(source: str | os.PathLike[str], model: Path) -> list[Path]:
    """The vision towers that may go with the GGUF file that a source led to, the likeliest first."""
    if isinstance(source, str) and not os.path.exists(source) and (hub_id := _HUB_ID.fullmatch(source)):
        return [hub.fetch_projector(hub_id["repo"], model.name)]
    return [model.with_name(name) for name in projectors_for(model.name, os.listdir(model.parent))]


def parse_source(source: str | os.PathLike[str]) -> Path | HubId:
    """The model's file or folder, if it is local. Nothing is downloaded."""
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
    if address := _HUB_ADDRESS.match(text):
        tag = address["tag"] or address["file"]
        raise InferError(f"{text} is a web address. Give the hub id instead: {address['repo']}{f':{tag}' * bool(tag)}")
    hub_id = _HUB_ID.fullmatch(text) if isinstance(source, str) else None
    if not hub_id or (not hub_id["tag"] and text.lower().endswith(_FILE_SUFFIXES)):
        raise InferError(f"no such file or folder: {path}. Give {_SOURCES}.")
    if Path(hub_id["owner"]).is_dir():
        raise InferError(
            f"no such file or folder: {path}. Check the path. "
            f"If you meant a model on the hub, run from a place that has no folder named {hub_id['owner']}."
        )
    return HubId(hub_id["repo"], hub_id["tag"])


def _model_in(folder: Path) -> Path:
    """The folder itself, unless its only weights are GGUF, beside which publishers often leave a `config.json`."""
    files = [file.name for file in folder.iterdir()]
    firsts = [shards[0] for shards in group_models(files).values()]
    if not firsts or WEIGHTS in files or INDEX in files:
        return folder
    if len(firsts) > 1:
        raise InferError(f"{folder} holds {len(firsts)} GGUF models. Give the path of one: {', '.join(firsts)}.")
    return folder / firsts[0]


def _folder_of(file: Path) -> Path:
    """The folder whose weights a safetensors file is part of. Any other file there would be passed over unseen."""
    single, index = file.with_name(WEIGHTS), file.with_name(INDEX)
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
        map_file(path).close()  # Names an empty file, a web page or a Git LFS pointer for what it is.
    refuse_pickles(path, os.listdir(path) if path.is_dir() else [path.name])
    raise InferError(f"{path} is not a model. Give {_SOURCES}.")

"""Ollama's folder: a manifest for each name, which lists that model's layers, and a blob for each layer."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

_SERVICE_FOLDERS = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
"""Where Linux's service keeps its models: after Ollama's own installer, and after distributions' packages."""
_TREES = ("manifests-v2", "manifests")
"""Later versions write to the first, and leave their older manifests in the second."""
_OWN_HOSTS = ("ollama.com", "registry.ollama.ai")
_NAME_PART = re.compile(r"\w[\w.:-]*", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER_TYPE = "application/vnd.ollama.image."
_MAX_TEXT_BYTES = 1 << 22


def folders() -> list[Path]:
    """As for Ollama itself, `OLLAMA_MODELS` takes the place of the usual folders."""
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    listed = [chosen] if chosen else ["~/.ollama/models", *_SERVICE_FOLDERS]
    return [Path(os.path.abspath(os.path.expanduser(folder))) for folder in listed]


def manifest_files(folder: Path) -> Iterator[tuple[list[str], Path]]:
    """Each manifest in a folder, after the names that it goes by. A folder that may not be read has none."""
    for tree in _TREES:
        for file in sorted(glob.glob("*/*/*/*", root_dir=folder / tree)):
            parts = [unquote(part) for part in Path(file).parts]
            if all(map(_NAME_PART.fullmatch, parts)) and not os.path.isdir(folder / tree / file):
                yield _names(*parts), folder / tree / file


def _names(host: str, namespace: str, model: str, tag: str) -> list[str]:
    """The name to list comes first. `user/model` would be taken for a hub id, so it is listed with its host."""
    name = f"{namespace}/{model}:{tag}"
    if host not in _OWN_HOSTS:
        return [f"{host}/{name}"]
    short = [f"{model}:{tag}"] if namespace == "library" else []
    return [*short, *(f"{each}/{name}" for each in _OWN_HOSTS), name]


@dataclass(frozen=True)
class Manifest:
    """The layers of one model. Reading it raises `OSError`, or `ValueError` with a clause that says what is wrong."""

    digest: str
    layers: dict[str, list[Path]]
    """The blobs of each kind of layer, such as `model` or `params`."""
    config: dict[str, Any]

    @classmethod
    def read(cls, folder: Path, file: Path) -> Manifest:
        data = _read(file)
        try:
            manifest = _runnable(folder, _object(data))
            layers: dict[str, list[Path]] = {}
            for layer in manifest.get("layers") or ():
                layers.setdefault(layer["mediaType"].removeprefix(_LAYER_TYPE), []).append(_blob(folder, layer))
            config = _blob(folder, manifest["config"]) if (manifest.get("config") or {}).get("digest") else None
        except (AttributeError, KeyError, TypeError):
            raise ValueError("its manifest is not in a form that is known") from None
        settings = _object(_read(config)) if config and config.exists() else {}
        return cls(hashlib.sha256(data).hexdigest(), layers, settings)

    def text(self, *kinds: str) -> str | None:
        """The text of the last layer that is of one of some kinds."""
        blobs = [blob for kind in kinds for blob in self.layers.get(kind, ())]
        return _read(blobs[-1]).decode(errors="replace") if blobs else None

    def parameters(self) -> dict[str, Any]:
        return {name: value for blob in self.layers.get("params", ()) for name, value in _object(_read(blob)).items()}


def _runnable(folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """A manifest may list one for each of Ollama's runners. The first with a GGUF file that is here is taken."""
    for child in sorted(manifest.get("manifests") or (), key=lambda child: child.get("runner") != "llamacpp"):
        if "layers" not in child and not _blob(folder, child).exists():
            continue
        whole: dict[str, Any] = child if "layers" in child else _object(_read(_blob(folder, child)))
        models = [layer for layer in whole["layers"] if layer["mediaType"] == f"{_LAYER_TYPE}model"]
        if models and _blob(folder, models[0]).exists():
            return whole
    return manifest


def _blob(folder: Path, layer: dict[str, Any]) -> Path:
    digest = _DIGEST.fullmatch(layer["digest"])
    if digest is None:
        raise ValueError(f"its manifest has {layer['digest']!r:.100} for a digest")
    return folder / "blobs" / f"sha256-{digest[1]}"


def _read(file: Path) -> bytes:
    if file.stat().st_size > _MAX_TEXT_BYTES or not file.is_file():
        raise ValueError(f"{file} is not a small file of text")
    return file.read_bytes()


def _object(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError("its manifest, config or parameters are not a JSON object")
    return value

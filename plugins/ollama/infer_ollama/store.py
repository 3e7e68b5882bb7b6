"""The models that Ollama has downloaded, with their system text and parameters. Its folder is only ever read."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from infer.errors import InferError
from infer.library import Defaults, LibraryModel
from infer_ollama.go_template import Untranslatable, refusal, to_jinja
from infer_ollama.manifests import Manifest, folders, manifest_files

_OPTIONS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")}
_OPTIONS |= {"repeat_penalty": "repetition_penalty", "num_predict": "max_tokens", "seed": "seed"}
"""Our generation options, by the names of Ollama's parameters."""
_NOT_APPLIED = {"mirostat": 0, "typical_p": 1, "tfs_z": 1}
"""The parameters that change sampling in ways that infer has not, each with the value that turns it off."""


class OllamaStore:
    name = "ollama"

    def models(self) -> Iterator[LibraryModel]:
        seen = set()
        for folder in folders():
            for names, file in manifest_files(folder):
                if names[0] not in seen:
                    seen.add(names[0])
                    yield self._model(names, folder, file)

    def remove(self, model: LibraryModel) -> int:
        name = model.name.removeprefix("ollama.com/")
        raise InferError(f"{model.name} is one of Ollama's models, which infer never changes. Run `ollama rm {name}`.")

    def _model(self, names: list[str], folder: Path, file: Path) -> LibraryModel:
        """A model that cannot be read has a problem, and harms no other."""
        name, *aliases = names
        listed = functools.partial(LibraryModel, name, store=self.name, aliases=tuple(aliases))
        try:
            manifest = Manifest.read(folder, file)
            parameters = manifest.parameters()
            blobs = {blob for layer in manifest.layers.values() for blob in layer}
            problem = _unsupported(manifest)
            return listed(
                source=str(manifest.layers.get("model", [file])[0]),
                nbytes=sum(blob.stat().st_size for blob in blobs),
                modified=datetime.fromtimestamp(file.lstat().st_mtime, UTC),
                digest=manifest.digest,
                settings=_settings(manifest, parameters),
                defaults=Defaults(manifest.text("system"), _options(parameters), template=_template(name, manifest)),
                projector=next(map(str, manifest.layers.get("projector", ())), None),
                warnings=tuple(
                    f"Ollama's {name} sets {key}, which infer does not apply."
                    for key, off in _NOT_APPLIED.items()
                    if parameters.get(key, off) != off
                ),
                problem=problem and f"Ollama's {name} cannot run here: {problem}. Use another model.",
            )
        except (OSError, ValueError) as error:
            reason = f"{error.filename} cannot be read ({error.strerror})" if isinstance(error, OSError) else error
            return listed(source=str(file), problem=f"Ollama's {name} is unusable: {reason}. Pull it again in Ollama.")


def _unsupported(manifest: Manifest) -> str | None:
    """What a model has that would change its answers, and cannot be honoured."""
    if "model" not in manifest.layers:
        return "it runs in Ollama's cloud" if manifest.config.get("remote_host") else "it has no GGUF file"
    for kind in ("model", "adapter", "projector"):
        if len(manifest.layers.get(kind, ())) > 1:
            return f"it has more than one {kind} layer"
    if "messages" in manifest.layers:
        return "its Modelfile starts each chat with messages of its own (MESSAGE)"
    return None


def _settings(manifest: Manifest, parameters: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if "adapter" in manifest.layers:
        settings["lora"] = str(manifest.layers["adapter"][0])
    context = _number(parameters, "num_ctx")
    if context and context > 0:
        settings["context"] = int(context)
    return settings


def _options(parameters: dict[str, Any]) -> dict[str, Any]:
    """To Ollama, a negative count or seed means none."""
    options: dict[str, Any] = {}
    for key, option in _OPTIONS.items():
        value = _number(parameters, key)
        if value is not None and (value > 0 or key not in ("num_predict", "repeat_penalty")):
            options[option] = value if key.endswith("_penalty") else max(value, 0)
    if (_number(parameters, "seed") or 0) < 0:
        del options["seed"]
    stop = parameters.get("stop") or []
    if not isinstance(stop, list) or not all(isinstance(text, str) for text in stop):
        raise ValueError("its parameter stop is not a list of texts")
    return options | {"stop": tuple(filter(None, stop))} if stop else options


def _number(parameters: dict[str, Any], key: str) -> float | None:
    value = parameters.get(key)
    if value is not None and (type(value) not in (int, float) or not abs(value) < 2**64):
        raise ValueError(f"its parameter {key} is {value!r:.80}, which is not a number")
    return value


def _template(name: str, manifest: Manifest) -> str | None:
    """The chat template for a file that has none. Some of Ollama's are in its own code, which is called a renderer."""
    source = manifest.text("prompt", "template")
    renderer = manifest.config.get("renderer")
    try:
        if renderer:
            raise Untranslatable(f"it is the renderer {renderer!r:.80}, which is a part of Ollama's program")
        return _translated(source) if source and source.strip() != "{{ .Prompt }}" else None
    except Untranslatable as problem:
        return refusal(
            f"Ollama's template for {name} cannot be used, since {problem}. "
            "Give the publisher's chat_template.jinja with --chat-template."
        )


_translated = functools.lru_cache(maxsize=256)(to_jinja)

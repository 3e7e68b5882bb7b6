"""Reads from a model's headers what it is, and whether the installed plugins can run it."""

from __future__ import annotations

import hashlib
import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from infer.checkpoints import Checkpoint
from infer.checkpoints.gguf import shards_of
from infer.errors import InferError
from infer.model.loading import closing_files
from infer.model.pooler import Pooler
from infer.model_stores import LibraryModel
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tracing import trace


class HeaderReader:
    """Traces each model once, and again when its files have changed. No weight is read."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._known: dict[str, tuple[str, dict[str, Any]]] = {}
        """By source: the state of its files, and the fields of a `LibraryModel` that were read from them."""
        self._lock = threading.Lock()

    def described(self, model: LibraryModel) -> LibraryModel:
        path = Path(model.source)
        try:
            files = sorted(filter(Path.is_file, path.iterdir() if path.is_dir() else shards_of(path)))
            statuses = [file.stat() for file in files]
        except OSError as error:
            return replace(model, problem=f"cannot read {path}: {error.strerror}. Check the path and its permissions.")
        state = repr([(status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode) for status in statuses])
        with self._lock:
            if self._known.get(model.source, ("", {}))[0] != state:
                self._known[model.source] = (state, self._read(path))
            model = replace(model, **self._known[model.source][1])
        return _measured(model, statuses, state) if statuses and not model.nbytes else model

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            with _without_warnings():
                traced = trace(self._plugins, path, None)
                pooler = Pooler.of(traced, Settings.check("setting", {}))
        except InferError as error:
            return {"problem": str(error)}
        checkpoint = traced.checkpoint
        closing_files(traced.tensors)()
        return {
            "arch": traced.architecture.name,
            "kind": "text" if pooler is None else "reranker" if pooler.reranks else "embedding",
            "parameters": sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values()),
            "quantization": self._quantization_of(checkpoint),
            "format": "gguf" if checkpoint.convention == "gguf" else "safetensors",
        }

    def _quantization_of(self, checkpoint: Checkpoint) -> str:
        """The mix that a GGUF file states, or else the format that most of the bytes are in."""
        stated = checkpoint.metadata.get("general.file_type")
        mixes = [mix for mix in self._plugins.mixes.all if type(stated) is int and mix.file_type == stated]
        nbytes = Counter[str]()
        for tensor in checkpoint.tensors.values():
            nbytes[tensor.format.name] += tensor.nbytes
        if not mixes:
            return max(nbytes, key=nbytes.__getitem__)
        # A variant such as Q4_K_L adds rules to the mix whose type it states, and Q3_K is only short for Q3_K_M.
        return min(mixes, key=lambda mix: (len(mix.rules), -len(mix.name))).name


def _measured(model: LibraryModel, statuses: list[os.stat_result], state: str) -> LibraryModel:
    """A store that gives only a path leaves the size, the time and the digest to be found from the files."""
    return replace(
        model,
        nbytes=sum(status.st_size for status in statuses),
        modified=datetime.fromtimestamp(max(status.st_mtime for status in statuses), UTC),
        digest=hashlib.sha256(f"{model.digest} {state}".encode()).hexdigest(),
    )


@contextmanager
def _without_warnings() -> Iterator[None]:
    """A model's warnings are for whoever loads it. Those of other threads still pass."""
    log = logging.getLogger("infer")
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        log.removeFilter(is_of_another_thread)

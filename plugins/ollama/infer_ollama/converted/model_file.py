"""The keys and tensors of a GGUF file, while they are being edited in memory."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from infer.checkpoints import Checkpoint


class ModelFile:
    """Keys go by their names without the architecture's prefix, unless they start with `tokenizer.`."""

    def __init__(self, original: Checkpoint) -> None:
        self.original = original
        self.architecture = original.architecture
        self.tensors = dict(original.tensors)
        self._metadata = dict(original.metadata)
        self._types = dict(original.number_types)
        self._has_changed = False

    def get(self, key: str) -> Any:
        """A key's value, with an array of numbers as a list. It is None if the file has no such key."""
        value = self._metadata.get(self._full(key))
        return value.tolist() if isinstance(value, np.ndarray) else value

    def set(self, key: str, value: object) -> None:
        """Set a key, or with None remove it."""
        if value is not None or self._full(key) in self._metadata:
            self._metadata[self._full(key)] = value
            self._types.pop(self._full(key), None)
            self._has_changed = True
        if value is None:
            self._metadata.pop(self._full(key), None)

    def rename_key(self, old: str, new: str) -> None:
        """If the file has both keys, the new one counts."""
        if self._full(new) not in self._metadata:
            self.set(new, self._metadata.get(self._full(old)))
        self.set(old, None)

    def rename_architecture(self, name: str) -> None:
        prefix = f"{self.architecture}."
        for key in [key for key in self._metadata if key.startswith(prefix)]:
            self._metadata[f"{name}.{key.removeprefix(prefix)}"] = self._metadata.pop(key)
        self.architecture = self._metadata["general.architecture"] = name
        self._has_changed = True

    def rename_tensors(self, pattern: str, replacement: str) -> None:
        """A tensor whose new name is taken keeps its own, and is then refused as one that is left over."""
        for name in list(self.tensors):
            renamed = re.sub(pattern, replacement, name)
            if renamed not in self.tensors:
                self.tensors[renamed] = replace(self.tensors.pop(name), name=renamed)
                self._has_changed = True

    def drop_tensors(self, *prefixes: str) -> None:
        for name in [name for name in self.tensors if name.startswith(prefixes)]:
            del self.tensors[name]
            self._has_changed = True

    def size(self, tensor: str, axis: int) -> int | None:
        """One of a tensor's dimensions, if the file has such a tensor."""
        shape = self.tensors[tensor].shape if tensor in self.tensors else ()
        return shape[axis] if axis < len(shape) else None

    def checkpoint(self) -> Checkpoint | None:
        """The edited checkpoint, or None if nothing was changed."""
        if not self._has_changed:
            return None
        return replace(
            self.original,
            architecture=self.architecture,
            metadata=self._metadata,
            tensors=self.tensors,
            number_types=self._types,
        )

    def _full(self, key: str) -> str:
        return key if key.startswith("tokenizer.") else f"{self.architecture}.{key}"

"""Ollama converts some models itself, with keys and tensor names of its own. These read them as llama.cpp's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from infer.checkpoints import Checkpoint
from infer_ollama.converted.families import FAMILIES
from infer_ollama.converted.model_file import ModelFile

_NOT_FOR_TEXT = ("v.", "mm.", "a.", "model.vision_tower.")
"""How the names of the tensors for images and sound start. Ollama keeps them in the model's own file."""
_WITH_TOWERS = ("gemma3", "gemma4", "qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe")


class OllamaTranslator:
    """No key marks a file as Ollama's. So each quirk is mended where it is found, and other files stay as they are."""

    name = "ollama"

    def translate(self, checkpoint: Checkpoint) -> Checkpoint | None:
        if checkpoint.convention != "gguf" or checkpoint.architecture not in FAMILIES:
            return None
        file = ModelFile(checkpoint)
        for mend in FAMILIES[checkpoint.architecture]:
            mend(file)
        file.drop_tensors(*_NOT_FOR_TEXT)
        translated = file.checkpoint()
        has_tower = checkpoint.architecture in _WITH_TOWERS and file.get("vision.block_count")
        if translated and has_tower and any(name.startswith("v.") for name in checkpoint.tensors):
            return replace(translated, tower=partial(_tower_in, checkpoint))
        return translated


def _tower_in(checkpoint: Checkpoint) -> Checkpoint:
    from infer_ollama.converted.towers import as_mmproj

    return as_mmproj(checkpoint)

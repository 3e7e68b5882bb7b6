"""Image cases of the families whose own processor writes an image's markup: Gemma 3, Gemma 4 and LFM2-VL.

Two of the processors exist only for torchvision, whose resizing differs from Pillow's by a level here and there. They
are given Pillow's, as the others have.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from .recipes import Json, Recipe
from .tokenizer import write_json
from .weights import Tensors

CHAT_POSITIONS = 8
"""The logits of a chat are kept for so many of its last positions."""
_CHAT = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who built it? "}]},
    {"role": "assistant", "content": "They don't know."},
    {"role": "user", "content": [{"type": "text", "text": " And this? "}, {"type": "image"}]},
]


def _resize_with_pillow(image: torch.Tensor, size: list[int], interpolation: Any, **_: Any) -> torch.Tensor:
    if image.ndim == 4:
        return torch.stack([_resize_with_pillow(each, size, interpolation) for each in image])
    resample = interpolation if isinstance(interpolation, int) else Image.Resampling[interpolation.name]
    resized = Image.fromarray(image.permute(1, 2, 0).numpy()).resize((size[1], size[0]), resample)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


@dataclass(frozen=True)
class Processor:
    """A family's processor, with the settings of a recipe."""

    recipe: Recipe
    folder: Path

    def write_settings(self) -> None:
        name = self.recipe.family.processor
        classes = {"processor_class": f"{name}Processor", "image_processor_type": f"{name}ImageProcessor"}
        write_json(self.folder / "preprocessor_config.json", self.recipe.processor | classes)

    def __call__(self, text: str, images: list[Image.Image], *, adds_bos: bool = True, **changes: Any) -> Tensors:
        """All that the model takes for a prompt. `changes` are to the settings of the image processor."""
        inputs = self._load(changes)(
            text=[text],
            images=[images],
            add_special_tokens=adds_bos,
            return_tensors="pt",
            images_kwargs=dict(changes),
        )
        return {name: value for name, value in inputs.items() if name != "attention_mask"}

    def chats(self, run: Any, image: Image.Image) -> tuple[Tensors, Json]:
        """Two images in two turns: as the recipe says, and then with its `other_processor`. The second is a strip."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        text = tokenizer.apply_chat_template(_CHAT, tokenize=False, add_generation_prompt=True)
        strip = (0, 0, image.width // 4, image.height)
        arrays = {}
        for name, changes in (("chat", {}), ("other_chat", self.recipe.other_processor)):
            inputs = self(text, [image, image.crop(strip)], adds_bos=False, **changes)
            arrays[f"{name}_ids"] = inputs["input_ids"][0]
            arrays[f"{name}_logits"] = run(inputs)[0, -CHAT_POSITIONS:]
        return arrays, {"messages": _CHAT, "strip": strip, "other_processor": self.recipe.other_processor}

    def _load(self, changes: Json) -> Any:
        import torchvision.transforms.v2.functional

        torchvision.transforms.v2.functional.resize = _resize_with_pillow
        name = self.recipe.family.processor
        settings = self.recipe.processor | changes
        kind = getattr(transformers, f"{name}ImageProcessorPil", None) or getattr(transformers, f"{name}ImageProcessor")
        if "max_soft_tokens" in settings:  # Transformers takes only the published budgets, which are 70 and more.
            sys.modules[kind.__module__]._SUPPORTED_SOFT_TOKENS = (settings["max_soft_tokens"],)  # type: ignore[attr-defined]
        parts = {
            "image_processor": kind(**settings),
            "tokenizer": transformers.AutoTokenizer.from_pretrained(self.folder),
        }
        if name == "Gemma3":
            parts["image_seq_length"] = settings["image_seq_length"]
        if name in ("Gemma4", "Gemma4Unified"):
            parts["feature_extractor"] = getattr(transformers, f"{name}AudioFeatureExtractor")()
            parts["video_processor"] = getattr(transformers, f"{name}VideoProcessor")()
        return getattr(transformers, f"{name}Processor")(**parts)

"""What the configs of all towers share: their main sizes, and how an image's pixels become the rows of patches."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, StrictBool, field_validator

from infer.architecture import PreparedImage
from infer.checkpoints import Checkpoint
from infer.config import Config, Positive, key, keys_under, size

if TYPE_CHECKING:
    from PIL.Image import Image

_Level = Annotated[float, Field(ge=-1e12, le=1e12)]
_NEUTRAL = {"do_rescale": {"rescale_factor": 1.0}, "do_normalize": {"image_mean": 0.0, "image_std": 1.0}}
"""For each stage that a processor may turn off, the settings with which it does nothing."""


class TowerConfig(Config):
    """A tower's settings, from `vision_config` and the image processor's config, or from an `mmproj` file."""

    outer_keys: ClassVar[Collection[str]] = ()
    """The keys that `config.json` has beside `vision_config`."""
    processor_keys: ClassVar[Collection[str]] = ("rescale_factor", "resample", "do_resize")
    """The fields that the image processor's config sets, besides the mean and the deviation."""
    processor_defaults: ClassVar[Mapping[str, Any]] = {}
    """What transformers takes for keys that this config leaves out, where the fields' defaults differ."""

    projector_type: str
    context: int = 2**24
    vocab: int = 1
    width: int = size("hidden_size", "embedding_length")
    text_width: int = size("text_width", "projection_dim")
    patch: int = size("patch_size")
    merge: int = size("projector.scale_factor")
    """So many patches each way become one token."""
    channels: Literal[3] = key("num_channels", default=3)

    image_mean: tuple[_Level, _Level, _Level] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    rescale_factor: Positive = 1 / 255
    resample: Literal[0, 1, 2, 3, 4, 5] = 2
    """Pillow's number for a filter."""
    do_resize: Literal[True] = True
    do_rescale: StrictBool = True
    do_normalize: StrictBool = True

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        if checkpoint.convention == "gguf":
            return {name.removeprefix("vision."): value for name, value in keys_under(checkpoint, "clip.").items()}
        metadata = checkpoint.metadata
        values = dict(cls.hf_defaults)
        text = section(metadata, "text_config") or metadata
        if "hidden_size" in text:
            values["text_width"] = text["hidden_size"]
        values |= {name: metadata[name] for name in cls.outer_keys if metadata.get(name) is not None}
        values |= processor_settings(
            {**cls.processor_defaults, **section(metadata, "image_processor")}, cls.processor_keys
        )
        return values | section(metadata, "vision_config")

    @field_validator("image_mean", "image_std", mode="before")
    @classmethod
    def _for_each_channel(cls, value: object) -> object:
        return (value,) * 3 if isinstance(value, int | float) else value

    def to_gguf(self) -> dict[str, Any]:
        """A setting of the processor that llama.cpp has no key for goes under its own name, if it is unusual."""
        fields = type(self).model_fields
        settings = {name: getattr(self, name) for name in self.processor_keys}
        unusual = {name: value for name, value in settings.items() if value != fields[name].default}
        vision = super().to_gguf() | unusual | {"image_mean": self.image_mean, "image_std": self.image_std}
        general = {"has_vision_encoder": True, "projector_type": self.projector_type, "use_gelu": True}
        return general | {f"vision.{name}": value for name, value in vision.items()}

    @property
    def patch_values(self) -> int:
        return 3 * self.patch**2

    @property
    def token_side(self) -> int:
        """The pixels that a token covers each way."""
        return self.patch * self.merge

    def resized(self, image: Image, rows: int, columns: int) -> Image:
        """The image at the size of so many rows and columns of tokens."""
        return image.resize((columns * self.token_side, rows * self.token_side), self.resample)

    def cut(self, image: Image) -> PreparedImage:
        """Normalise an image and cut it into patches, whose `pixels` are [channel, y, x].

        Tokens go row by row, and have plain positions. The patches of each token are neighbours, so it can pool them.
        """
        rows = image.height // self.token_side
        columns = image.width // self.token_side
        levels = np.asarray(image, np.float32)[: rows * self.token_side, : columns * self.token_side]
        mean, std = np.array([self.image_mean, self.image_std], np.float32)
        normalized = (levels * self.rescale_factor - mean) / std
        blocks = normalized.reshape(rows, self.merge, self.patch, columns, self.merge, self.patch, 3)
        pixels = blocks.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, self.patch_values)
        grid = np.indices((1, rows * self.merge, columns * self.merge), np.int32)
        patches = grid.reshape(3, rows, self.merge, columns, self.merge).transpose(1, 3, 2, 4, 0).reshape(-1, 3)
        tokens = np.arange(rows * columns, dtype=np.int32)[:, None].repeat(3, axis=1)
        return PreparedImage({"pixels": pixels}, patches, tokens)


def section(values: Any, name: str) -> dict[str, Any]:
    """A table within a config, without its nulls. It is empty if there is none."""
    table = values.get(name)
    return {name: value for name, value in table.items() if value is not None} if isinstance(table, dict) else {}


def processor_settings(processor: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Some keys of an image processor's config, with its normalisation. A stage that it turns off is made neutral."""
    chosen = {name: value for name, value in processor.items() if name in (*keys, *_NEUTRAL, "image_mean", "image_std")}
    for stage, neutral in _NEUTRAL.items():
        if chosen.get(stage) is False:
            chosen |= neutral
    return chosen


def stored_shape(checkpoint: Checkpoint, name: str, axis: int) -> int:
    """A size that only a tensor's shape states. If there is no such tensor it is 1, and tracing refuses the file."""
    tensor = checkpoint.tensors.get(name)
    return tensor.shape[axis] if tensor and -len(tensor.shape) <= axis < len(tensor.shape) else 1

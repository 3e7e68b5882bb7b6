"""Model configs. One pydantic class reads both `config.json` and GGUF metadata."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_origin

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator

from infer.checkpoints import Checkpoint
from infer.checkpoints.fp8 import is_fp8
from infer.checkpoints.gguf import Strings
from infer.settings import explain
from infer.text.pairs import PairTemplate

__all__ = ["Config", "Positive", "count", "key", "keys_under", "size"]

MAX_LAYERS = 2**12
MAX_LISTED = 2**18
"""The most items that the arrays among a GGUF file's settings may have in all."""
_QUANTIZATION_KEYS = ("quantization_config", "quantization", "compression_config")

Positive = Annotated[float, Field(ge=1e-12, le=1e12)]
"""A factor or a base, well within what float32 arithmetic can carry."""


def key(*names: str, **constraints: Any) -> Any:
    """A field, by its name in `config.json` and then in GGUF, where the architecture's prefix is left off."""
    return Field(validation_alias=AliasChoices(*names), **constraints)


def size(*names: str, **constraints: Any) -> Any:
    """A `key` for an integer above 0."""
    return key(*names, gt=0, le=2**24, strict=True, **constraints)


def count(*names: str, **constraints: Any) -> Any:
    """A `key` for an integer that may be 0."""
    return key(*names, ge=0, le=2**24, strict=True, **constraints)


class Config(BaseModel):
    """The settings that the engine needs of every model. Each architecture has a subclass with its own.

    A setting that changes the arithmetic must be a field, if only a `Literal` of the values that are understood, so
    that any other is refused by name.
    """

    # Every installed architecture is imported at each start, and only one is used.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)
    hf_defaults: ClassVar[Mapping[str, Any]] = {}
    """What transformers takes for keys that `config.json` leaves out, where GGUF's default differs or there is none."""
    hf_nullable: ClassVar[Collection[str]] = ()
    """The keys for which a null means none. For the rest, a null means the default."""
    unread_in_gguf: ClassVar[Collection[str]] = ()
    """Keys and constants that other programs pass over in this family's files. A model that needs one is refused."""

    layers: int = size("num_hidden_layers", "block_count")
    context: int = size("max_position_embeddings", "context_length")
    vocab: int = size("vocab_size")
    tied: bool = key("tie_word_embeddings", default=False)
    """Whether the embedding table may serve as the head."""
    # Any quantisation but FP8 is refused, under the key of transformers, of MLX, or of the first compressed-tensors.
    quantization_config: None = None
    quantization: None = None
    compression_config: None = None

    @field_validator(*_QUANTIZATION_KEYS, mode="before")
    @classmethod
    def _unless_read(cls, settings: object) -> object:
        """The reader has already joined the codes of FP8 with their scales."""
        return None if is_fp8(settings) else settings or None

    @field_validator("layers")
    @classmethod
    def _few_enough(cls, layers: int) -> int:
        if layers > MAX_LAYERS:
            raise ValueError(f"the limit is {MAX_LAYERS:,}")
        return layers

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """The values to validate. Extend it for what a file only implies."""
        if checkpoint.convention == "hf":
            text = checkpoint.metadata.get("text_config")
            # The head is outside the text model, so the outer config says whether it is tied.
            head = {"tie_word_embeddings": checkpoint.metadata.get("tie_word_embeddings")}
            sources = cls.hf_defaults, checkpoint.metadata, text if isinstance(text, dict) else {}, head
            pairs = (pair for source in sources for pair in source.items())
            return {name: value for name, value in pairs if value is not None or name in cls.hf_nullable}
        values = keys_under(checkpoint, f"{checkpoint.architecture}.")
        table = checkpoint.tensors.get("token_embd.weight")
        # A missing table is reported later, by name, when the forward asks for it.
        values["vocab_size"] = table.shape[0] if table and table.shape else values.get("vocab_size", 1)
        return values | {"tie_word_embeddings": True}

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        try:
            return cls.model_validate(cls.gather(checkpoint))
        except ValidationError as error:
            raise checkpoint.unusable(cls._describe(error.errors()[0], checkpoint)) from None

    def to_gguf(self) -> dict[str, Any]:
        """The keys of a GGUF file, without the architecture's prefix: each stated field under the last of its names.

        Extend it for what a file says in another way. A model that its keys do not describe is refused, not written.
        """
        keys = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            is_usual = get_origin(field.annotation) is Literal and value == field.default
            is_stated = name in self.model_fields_set and name != "tied" and value not in (None, ()) and not is_usual
            if is_stated and isinstance(field.validation_alias, AliasChoices):
                keys[str(field.validation_alias.choices[-1])] = value
        return {name: value for name, value in keys.items() if isinstance(value, int | float | str | tuple)}

    def gguf_constants(self) -> dict[str, NDArray[Any]]:
        """Settings that GGUF holds as tensors, by name."""
        return {}

    def pair_template(self, checkpoint: Checkpoint) -> PairTemplate | None:
        """If the model is a reranker, its family's prompt for a query and a document. That of its files comes first.

        A model that writes text and has one is scored by the log-odds of the tokens `yes` and `no`.
        """
        return None

    @classmethod
    def _describe(cls, problem: Any, checkpoint: Checkpoint) -> str:
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            aliases = [field.validation_alias for field in cls.model_fields.values()]
            names = next((a.choices for a in aliases if isinstance(a, AliasChoices) and name in a.choices), [name])
            return f"its config lacks {names[-1 if checkpoint.convention == 'gguf' else 0]}"
        if not name:
            return explain(problem)
        if problem["type"] == "none_required" and name in _QUANTIZATION_KEYS:
            kind = _quantization_kind(problem["input"])
            return f"its weights are quantised as {kind} ({name}), which is not supported in safetensors"
        if problem["type"] in ("none_required", "extra_forbidden"):
            return f"its config sets {name} to {problem['input']!r:.200}, which is not supported"
        return f"its config sets {name} to {problem['input']!r:.200}, but {explain(problem)}"


def keys_under(checkpoint: Checkpoint, prefix: str) -> dict[str, Any]:
    """The GGUF keys that have a prefix, without it, and with their arrays as lists."""
    found = {name.removeprefix(prefix): value for name, value in checkpoint.metadata.items() if name.startswith(prefix)}
    arrays = {name: value for name, value in found.items() if isinstance(value, np.ndarray | Strings)}
    listed = sum(map(len, arrays.values()))
    if listed > MAX_LISTED:
        raise checkpoint.unusable(f"its {prefix}* keys list {listed:,} items, and the limit is {MAX_LISTED:,}")
    return found | {name: list(each) if isinstance(each, Strings) else each.tolist() for name, each in arrays.items()}


def _quantization_kind(settings: object) -> str:
    match settings:
        case {"quant_method": str(method)}:
            return method
        case {"group_size": int(), "bits": int(bits)}:
            return f"MLX's {bits} bits"
    return repr(settings)[:100]

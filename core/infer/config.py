"""Model configs. One pydantic class reads both `config.json` and GGUF metadata."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from infer.checkpoints import Checkpoint
from infer.settings import explain

Positive = Annotated[float, Field(ge=1e-12, le=1e12)]
"""A factor or a base, well within what float32 arithmetic can carry."""


def key(*names: str, **constraints: Any) -> Any:
    """A field, by its name in `config.json` and then in GGUF, where the architecture's prefix is left off."""
    return Field(validation_alias=AliasChoices(*names), **constraints)


def size(*names: str, **constraints: Any) -> Any:
    """A field that counts something."""
    return key(*names, gt=0, le=2**24, strict=True, **constraints)


def count(*names: str, **constraints: Any) -> Any:
    """A field that counts something of which there may be none."""
    return key(*names, ge=0, le=2**24, strict=True, **constraints)


class Config(BaseModel):
    """What the engine needs of every model.

    A setting that changes the arithmetic must be a field, if only a `Literal` of the values that are understood, so
    that any other is refused by name.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    hf_defaults: ClassVar[Mapping[str, Any]] = {}
    """What transformers takes for keys that `config.json` leaves out, where GGUF's default differs or there is none."""
    hf_nullable: ClassVar[Collection[str]] = ()
    """Those of them for which a null means none. For the rest it means the default."""

    layers: int = size("num_hidden_layers", "block_count")
    context: int = size("max_position_embeddings", "context_length")
    vocab: int = size("vocab_size")
    tied: bool = key("tie_word_embeddings", default=False)
    """Whether the embedding table may serve as the head."""
    quantization_config: None = None

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """The values to validate. Extend it for what a file only implies."""
        if checkpoint.convention == "hf":
            whole, text = checkpoint.metadata, checkpoint.metadata.get("text_config")
            # The head belongs to the whole model, and so does the word on whether it is tied.
            head = {"tie_word_embeddings": whole.get("tie_word_embeddings")}
            sources = cls.hf_defaults, whole, text if isinstance(text, dict) else {}, head
            pairs = (pair for source in sources for pair in source.items())
            return {name: value for name, value in pairs if value is not None or name in cls.hf_nullable}
        prefix = f"{checkpoint.architecture}."
        values = {
            name.removeprefix(prefix): value.tolist() if isinstance(value, np.ndarray) else value
            for name, value in checkpoint.metadata.items()
            if name.startswith(prefix)
        }
        table = checkpoint.tensors.get("token_embd.weight")
        # With no table, tracing names it.
        values["vocab_size"] = table.shape[0] if table and table.shape else values.get("vocab_size", 1)
        return values | {"tie_word_embeddings": True}

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        try:
            return cls.model_validate(cls.gather(checkpoint))
        except ValidationError as error:
            raise checkpoint.unusable(cls._describe(error.errors()[0], checkpoint)) from None

    @classmethod
    def _describe(cls, problem: Any, checkpoint: Checkpoint) -> str:
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            aliases = [field.validation_alias for field in cls.model_fields.values()]
            names = next((a.choices for a in aliases if isinstance(a, AliasChoices) and name in a.choices), [name])
            return f"its config lacks {names[-1 if checkpoint.convention == 'gguf' else 0]}"
        if not name:
            return explain(problem)
        if problem["type"] in ("none_required", "extra_forbidden"):
            return f"its config sets {name} to {problem['input']!r:.200}, which is not supported"
        return f"its config sets {name} to {problem['input']!r:.200}, but {explain(problem)}"

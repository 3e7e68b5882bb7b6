"""The config of BERT, RoBERTa and XLM-RoBERTa."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from infer import layers as nn
from infer.architecture import Misfit
from infer.checkpoints import Checkpoint
from infer.config import Config, count, key, size
from infer_architectures.builtin_config import refuse_remote_code


class BertConfig(Config):
    """BERT's settings. `context` counts the positions that a text can have, and not RoBERTa's unused ones."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 30_522,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
    }
    unread_in_gguf: ClassVar[Collection[str]] = ("type_vocab_size", "first_position")
    has_biases: ClassVar[bool] = True

    width: int = size("hidden_size", "embedding_length")
    mlp_width: int = size("intermediate_size", "feed_forward_length")
    heads: int = size("num_attention_heads", "attention.head_count")
    token_types: int = size("type_vocab_size", default=2)
    first_position: int = count("first_position", default=0)
    """The row of the table that a text's first token gets. The GGUF converter has cut off those before it."""
    eps: float = key("layer_norm_eps", "attention.layer_norm_epsilon", default=1e-12, ge=0, le=1e12)
    hidden_act: Literal[
        "gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish"
    ] = key("hidden_act", "hidden_activation", default="gelu")
    pooling: nn.Pooling
    position_embedding_type: Literal["absolute"] = "absolute"
    causal: Literal[False] = key("is_decoder", "attention.causal", default=False)
    add_cross_attention: Literal[False] = False
    classifier_activation: Literal["tanh"] = key("classifier.activation", default="tanh")
    classifier_pooling: Literal[2] = key("classifier.pooling_type", default=2)

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        refuse_remote_code(checkpoint)
        values = super().gather(checkpoint)
        values["first_position"] = 0
        if checkpoint.convention == "gguf":
            _refuse_lost_pooler(checkpoint)
            types = checkpoint.tensors.get("token_types.weight")
            values["type_vocab_size"] = math.prod(types.shape[:-1]) if types else 1
        elif checkpoint.architecture != "bert":  # RoBERTa's positions start after the id of its padding token.
            padding = values.get("pad_token_id", 1)
            if type(padding) is not int or padding < 0:
                raise checkpoint.unusable(f"its pad_token_id is {padding!r:.80}, which is not a token id")
            values["first_position"] = padding + 1
            if type(values["max_position_embeddings"]) is int:
                values["max_position_embeddings"] -= padding + 1
        # For a folder with no modules.json, sentence-transformers takes the mean.
        return values | {"pooling": nn.Pooling.gather(checkpoint, values, implied="mean", classified="cls")}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"its hidden_size, {self.width}, is not {self.heads} equal heads")
        return self

    def to_gguf(self) -> dict[str, Any]:
        if self.pooling.dense:
            raise Misfit("files of its architecture have no place for its dense layers after pooling")
        if "gelu" not in self.hidden_act:
            raise Misfit(f"other programs would take its hidden_act, {self.hidden_act}, for gelu")
        attention = {"attention.causal": False, "attention.layer_norm_epsilon": self.eps}
        return super().to_gguf() | attention | self.pooling.to_gguf()


def _refuse_lost_pooler(checkpoint: Checkpoint) -> None:
    """A whole file has both tensors. Where there is one, it is the classifier, under either name."""
    if ("cls.output.weight" in checkpoint.tensors) != ("cls.weight" in checkpoint.tensors):
        raise checkpoint.unusable(
            "it lacks the pooler before its classifier, which llama.cpp's converter drops, so its scores "
            "would be wrong (load its Hugging Face folder, or convert that with `infer quantize`)"
        )

"""The config and the tensor names that most decoder-only transformers share."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from infer.checkpoints import Checkpoint
from infer.config import Config, count, key, size
from infer.graph.builder import Tensor
from infer.layers.functions import rms_norm
from infer.layers.pooling import POOLING_TENSORS, DecoderPooling, Pooling, pool
from infer.layers.rotary import Rope
from infer.weights import Joined, Misfit, Name, Reordering, Tensors, Weights, rename_tensors

ROPE_FREQS = "rope_freqs.weight"
"""The tensor in which GGUF has a divisor for each rotary frequency, for scaling that it has no keys for."""
_MAX_ROPE_FREQS = 2**16
_OTHER_PARTS = re.compile(
    r"(model\.|language_model\.)?"
    r"(visual|vision_tower|vision_embedder|audio_tower|multi_modal_projector|embed_vision|embed_audio|mtp)\."
)
"""The towers and the draft layers, on which the logits of a text do not depend."""

_ARITHMETIC = (
    *("per_layer_config", "final_logit_softcapping", "attn_logit_softcapping", "attention.sliding_window"),
    *("logit_scale", "embedding_scale", "residual_scale", "swiglu_clamp", "swiglu_clamp_exp", "swiglu_clamp_shexp"),
    *("attention.rope_pattern", "attention.value_scale", "attention.output_scale", "attention.temperature_scale"),
    *("attention.scale", "use_bidirectional_attention", "rope_traditional"),
)
"""Keys that change the arithmetic in some families. They are refused in one that has no field for them."""


class DecoderConfig(Config):
    """The settings of a Llama-like decoder. A family subclasses it, and adds what is its own."""

    partial_rotary: ClassVar[bool] = False
    """Whether the family heeds `partial_rotary_factor`."""
    implied_pooling: ClassVar[str | None] = None
    """The pooling mode of a family that only embeds, for files that state none."""
    unread_in_gguf: ClassVar[Collection[str]] = ("expert_weights_norm", "expert_weights_scale", "nextn_predict_layers")

    width: int = size("hidden_size", "embedding_length")
    mlp_width: int = size("intermediate_size", "feed_forward_length")
    heads: int = size("num_attention_heads", "attention.head_count")
    stated_kv_heads: int | None = size("num_key_value_heads", "attention.head_count_kv", default=None)
    stated_head_dim: int | None = size("head_dim", "attention.key_length", default=None)
    eps: float = key("rms_norm_eps", "attention.layer_norm_rms_epsilon", default=1e-6, ge=0, le=1e12)
    rope: Rope
    experts: Literal[0] = key("num_local_experts", "num_experts", "expert_count", default=0)
    causal: Literal[True] = key("is_causal", "attention.causal", default=True)
    attention_bias: bool = False
    mlp_bias: bool = False
    pooling: DecoderPooling | None = None
    draft_layers: int = count("nextn_predict_layers", default=0)
    """GGUF counts them among the blocks, after the model's own. They are not run."""
    alibi: Literal[0] = key("attention.max_alibi_bias", default=0)
    clamp: Literal[0] = key("attention.clamp_kqv", default=0)

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        values["rope"] = Rope.gather(values, partial=cls.partial_rotary)
        if ROPE_FREQS in checkpoint.tensors:
            pairs = math.prod(checkpoint.tensors[ROPE_FREQS].shape)
            if not 0 < pairs <= _MAX_ROPE_FREQS:
                raise checkpoint.unusable(f"its tensor {ROPE_FREQS} has {pairs:,} values, which fits no head")
            values["rope"]["divisors"] = checkpoint.tensors[ROPE_FREQS].decode().tolist()
        length = values.get("attention.value_length", 1)
        if type(length) is not int or length < 1:
            raise checkpoint.unusable(f"its attention.value_length is {length!r:.80}, which is not a size")
        if type(values.get("block_count")) is type(values.get("nextn_predict_layers")) is int:
            values["block_count"] -= values["nextn_predict_layers"]
        return values | {"pooling": Pooling.gather(checkpoint, values, cls.implied_pooling)}

    def to_gguf(self) -> dict[str, Any]:
        if self.pooling and self.pooling.dense and not self.implied_pooling:
            raise Misfit("files of its architecture have no place for its dense layers after pooling")
        attention = {
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.eps,
        }
        pooling = self.pooling.to_gguf() if self.pooling else {}
        return super().to_gguf() | attention | self.rope.to_gguf(self.head_dim) | pooling

    def gguf_constants(self) -> dict[str, NDArray[Any]]:
        divisors = self.rope.gguf_divisors(self.head_dim)
        return {ROPE_FREQS: divisors} if (divisors != 1).any() else {}

    def check_each_layer(self, **lists: Collection[object]) -> None:
        """Refuse a per-layer list that is neither empty nor as long as the model has layers."""
        for name, entries in lists.items():
            if len(entries) not in (0, self.layers, self.layers + self.draft_layers):
                raise ValueError(f"it has {self.layers} layers and {len(entries)} {name}")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unheeded(cls, values: dict[str, Any]) -> dict[str, Any]:
        fields = cls.model_fields.items()
        heeded = {alias for name, field in fields for alias in getattr(field.validation_alias, "choices", [name])}
        for name in _ARITHMETIC:
            if values.get(name) and name not in heeded:
                raise ValueError(f"its config sets {name} to {values[name]!r:.200}, which is not supported")
        return values

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"its {self.heads} heads cannot share {self.kv_heads} KV heads")
        self.rope.pairs(self.head_dim)
        return self

    @property
    def kv_heads(self) -> int:
        return self.stated_kv_heads or self.heads

    @property
    def head_dim(self) -> int:
        return self.stated_head_dim or self.width // self.heads

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim


def by_layer(values: dict[str, Any], name: str) -> list[Any]:
    """GGUF may give a size for each layer. This takes such a list out, and leaves its largest in its place."""
    sizes = values.get(name)
    if not isinstance(sizes, list) or not sizes or any(type(each) is not int for each in sizes):
        return []
    values[name] = max(sizes) or None
    return sizes


def decoder_tensors(tensors: Tensors, config: DecoderConfig) -> Tensors:
    """The text model's tensors, named as in a checkpoint that has nothing else."""
    drafts = range(config.layers, config.layers + config.draft_layers)
    own = {}
    for name, tensor in tensors.items():
        block = re.match(r"blk\.(\d{1,9})\.", name)
        is_draft = block and int(block[1]) in drafts
        if not (is_draft or _OTHER_PARTS.match(name) or name == ROPE_FREQS or name.endswith(".rotary_emb.inv_freq")):
            own[name] = tensor
    return rename_tensors(own, _text_model_name)


def conclude(x: Tensor, w: Weights, config: DecoderConfig) -> Tensor:
    """The final norm, and then each token's logits, or an embedding model's vector."""
    x = rms_norm(x, w.norm, config.eps)
    if config.pooling is None:
        return x @ w.head
    w.skip("head")
    return pool(x, w, config.pooling)


def _text_model_name(name: str) -> str:
    plain = name.replace("language_model.", "", 1)
    is_bare = re.match(r"(layers|embed_tokens\w*|norm|embedding_norm|per_layer_\w*projection\w*)\.", plain)
    return f"model.{plain}" if is_bare else plain


TINY_DECODER = {
    "vocab_size": 131,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "rope_theta": 500.0,
}


def layer_name(hf: str, gguf: str, *shape: str, **details: Any) -> Name:
    return Name(f"model.layers.{{}}.{hf}.weight", f"blk.{{}}.{gguf}.weight", shape, **details)


def _interleave_pairs(source: DecoderConfig, target: DecoderConfig, length: int) -> NDArray[np.intp] | None:
    """The converter's permutation of Q and K, which makes the two halves of each rotary pair neighbours."""
    if source.rope.adjacent or not target.rope.adjacent:
        return None
    rotary_dims = 2 * target.rope.pairs(target.head_dim)
    heads = np.arange(length).reshape(-1, target.head_dim)
    heads[:, :rotary_dims] = heads[:, np.arange(rotary_dims).reshape(2, -1).T.ravel()]
    return heads.ravel()


_PAIRS = Reordering("adjacent", _interleave_pairs)
_QKV = {"biased": "qkv_bias", "part_of": Joined("blk.{}.attn_qkv.weight", ("q", "k", "v"))}
DECODER_TENSORS = {
    "embed": Name("model.embed_tokens.weight", "token_embd.weight", ("vocab", "width")),
    "attention_norm": layer_name("input_layernorm", "attn_norm", "width"),
    "q": layer_name("self_attn.q_proj", "attn_q", "q_width", "width", reordering=_PAIRS, **_QKV),
    "k": layer_name("self_attn.k_proj", "attn_k", "kv_width", "width", reordering=_PAIRS, **_QKV),
    "v": layer_name("self_attn.v_proj", "attn_v", "kv_width", "width", **_QKV),
    "out": layer_name("self_attn.o_proj", "attn_output", "width", "q_width", biased="attention_bias"),
    "mlp_norm": layer_name("post_attention_layernorm", "ffn_norm", "width"),
    "gate": layer_name("mlp.gate_proj", "ffn_gate", "mlp_width", "width", biased="mlp_bias"),
    "up": layer_name("mlp.up_proj", "ffn_up", "mlp_width", "width", biased="mlp_bias"),
    "down": layer_name("mlp.down_proj", "ffn_down", "width", "mlp_width", biased="mlp_bias"),
    "norm": Name("model.norm.weight", "output_norm.weight", ("width",)),
    "head": Name("lm_head.weight", "output.weight", ("vocab", "width"), tied_to="embed", precision="high"),
    **POOLING_TENSORS,
}
QK_NORMS = {
    "q_norm": layer_name("self_attn.q_norm", "attn_q_norm", "head_dim", reordering=_PAIRS),
    "k_norm": layer_name("self_attn.k_norm", "attn_k_norm", "head_dim", reordering=_PAIRS),
}

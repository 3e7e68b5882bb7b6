"""Gemma 4's config. Its layers differ in their sizes, which each kind of file says in a way of its own."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from infer.checkpoints import Checkpoint
from infer.config import count, size
from infer.layers import ROPE_FREQS, MixtureConfig, by_layer
from infer_architectures.gemma_config import Gemma3Config

Size = Annotated[int, Field(gt=0, le=2**24, strict=True)]
_BIDIRECTIONAL_IMAGES = "attention.bidirectional_images"


class LayerSizes(BaseModel):
    """The sizes in which one layer differs from the rest, as `per_layer_config` gives them."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(Gemma3Config, MixtureConfig):
    """Gemma 4's settings. The inherited sizes are those of a windowed layer, and `of_layer` gives any layer's."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma3Config.hf_defaults,
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }
    unread_in_gguf: ClassVar[Collection[str]] = MixtureConfig.unread_in_gguf

    experts: int = count("num_experts", "expert_count", default=0)
    stated_head_dim: int | None = size("head_dim", "attention.key_length_swa")
    global_head_dim: int = size("global_head_dim", "attention.key_length")
    num_global_key_value_heads: Size | None = None
    per_layer_config: Mapping[int, LayerSizes] | None = None
    kv_head_counts: tuple[Size, ...] = ()
    mlp_widths: tuple[Size, ...] = ()
    use_double_wide_mlp: bool = False
    """Whether the layers that share keys and values have an MLP of twice the width."""
    sharing_layers: int = count("num_kv_shared_layers", "attention.shared_kv_layers", default=0)
    """So many of the last layers reuse the keys and values of the last earlier layer of their type."""
    attention_k_eq_v: bool = False
    """Whether global layers make their values with the keys' matrix."""
    input_width: int = count("hidden_size_per_layer_input", "embedding_length_per_layer_input", default=0)
    """The width of the embedding that each layer has for itself."""
    vocab_size_per_layer_input: Size | None = None
    use_bidirectional_attention: Literal[False, "vision"] = False  # type: ignore[assignment]
    """With "vision", the tokens of an image attend to each other in the windowed layers."""
    one: ClassVar[int] = 1

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        if checkpoint.convention == "hf":
            if checkpoint.architecture.startswith("gemma4_unified"):  # The same decoder, without these.
                values |= {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
                stated = checkpoint.metadata.get("text_config") or checkpoint.metadata
                if isinstance(stated, Mapping) and "use_bidirectional_attention" not in stated:
                    values["use_bidirectional_attention"] = "vision"
            return values | {"num_experts": values.get("num_experts") if values.get("enable_moe_block") else 0}
        if checkpoint.tensors and ROPE_FREQS not in checkpoint.tensors:
            raise checkpoint.unusable(f"it lacks the tensor {ROPE_FREQS}")
        # Only the file's tensors say whether keys serve as values, and whether there are experts.
        kinds = values["layer_types"] if isinstance(values.get("layer_types"), list) else []
        blocks = [f"blk.{n}" for n, kind in enumerate(kinds) if kind == "full_attention"]
        own_values = {f"{block}.attn_{name}.weight" for block in blocks for name in ("v", "qkv")}
        values["attention_k_eq_v"] = own_values.isdisjoint(checkpoint.tensors)
        if checkpoint.tensors and not any("_exps." in name for name in checkpoint.tensors):
            values["expert_count"] = 0
        # llama.cpp's files do not say this. Of the published models, those with per-layer inputs are causal throughout.
        if values.get(_BIDIRECTIONAL_IMAGES, not values.get("embedding_length_per_layer_input")):
            values["use_bidirectional_attention"] = "vision"
        values["kv_head_counts"] = by_layer(values, "attention.head_count_kv")
        values["mlp_widths"] = by_layer(values, "feed_forward_length")
        return values

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        self.check_each_layer(layer_types=self.layer_types, KV=self.kv_head_counts, widths=self.mlp_widths)
        if self.input_width and self.vocab_size_per_layer_input not in (None, self.vocab):
            raise ValueError(f"its vocab_size_per_layer_input is not its vocab_size, {self.vocab}")
        own = {self.is_global(layer) for layer in range(min(self.layers - self.sharing_layers, 4096))}
        for layer in range(min(self.layers, 4096)):
            sizes = self.of_layer(layer)
            sizes.rope.pairs(sizes.head_dim)
            if self.heads % sizes.kv_heads:
                raise ValueError(f"its {self.heads} heads cannot share {sizes.kv_heads} KV heads")
            if self.is_global(layer) not in own:
                raise ValueError(f"its num_kv_shared_layers leaves layer {layer} no keys and values to share")
        return self

    def to_gguf(self) -> dict[str, Any]:
        layers = [self.of_layer(layer) for layer in range(self.layers)]
        slides = [not self.is_global(layer) for layer in range(self.layers)]
        last = layers[-1]  # It is always global.
        local = layers[slides.index(any(slides))]
        listed = {
            "attention.head_count_kv": [layer.kv_heads for layer in layers],
            "feed_forward_length": [layer.mlp_width for layer in layers],
        }
        is_bidirectional = self.use_bidirectional_attention == "vision"
        is_implied = is_bidirectional != bool(self.input_width)
        return {
            **super().to_gguf(),
            **({} if is_implied else {_BIDIRECTIONAL_IMAGES: is_bidirectional}),
            **last.rope.to_gguf(last.head_dim),
            **{name: sizes if len(set(sizes)) > 1 else sizes[0] for name, sizes in listed.items()},
            **dict.fromkeys(("attention.key_length", "attention.value_length"), last.head_dim),
            **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), local.head_dim),
            "rope.dimension_count_swa": 2 * local.rope.pairs(local.head_dim),
            "attention.sliding_window_pattern": slides,
        }

    def gguf_constants(self) -> dict[str, NDArray[Any]]:
        return {ROPE_FREQS: self.rope.gguf_divisors(self.of_layer(self.layers - 1).head_dim)}

    def is_global(self, layer: int) -> bool:
        return layer == self.layers - 1 or super().is_global(layer)

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.layers - self.sharing_layers

    def of_layer(self, layer: int) -> Self:
        """The config of a model whose layers are all like this one."""
        is_global = self.is_global(layer)
        own = LayerSizes()
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(layer, own)
        elif is_global:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = LayerSizes(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        mlp_width = self.mlp_width * (2 if self.use_double_wide_mlp and self.shares_kv(layer) else 1)
        stated_kv_heads = self.kv_head_counts[layer] if self.kv_head_counts else self.kv_heads
        sizes = {
            "stated_head_dim": own.head_dim or self.head_dim,
            "stated_kv_heads": own.num_key_value_heads or stated_kv_heads,
            "mlp_width": self.mlp_widths[layer] if self.mlp_widths else mlp_width,
            "rope": self.rope if is_global else self.local_rope,
        }
        return self.model_copy(update=sizes)

    @property
    def inputs_width(self) -> int:
        return self.layers * self.input_width

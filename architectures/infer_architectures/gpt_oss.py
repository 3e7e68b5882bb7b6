"""gpt-oss: attention with sinks, in a window on every other layer, and experts with biases and a clamped SwiGLU."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from infer import layers as nn
from infer.architecture import Architecture, Misfit, Name, Tensors, Weights, check_shape
from infer.checkpoints import Checkpoint, StoredTensor
from infer.config import Positive, size
from infer.layers import Step, Tensor
from infer.ops import Gating, clamped_swiglu
from infer_architectures.builtin_config import BuiltinConfig

_OLLAMA = "gptoss"
"""The architecture's name in the files that Ollama writes."""
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_YARN_OPTIONS = ("beta_fast", "beta_slow", "truncate")


class GptOssConfig(nn.MixtureConfig, BuiltinConfig):
    """The settings of gpt-oss."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 201_088,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
    }
    router_bias: ClassVar[bool] = True

    experts: int = size("num_local_experts", "num_experts", "expert_count")  # type: ignore[assignment]
    attention_bias: bool = True
    window: int = size("sliding_window", "attention.sliding_window")
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] = ()
    window_period: int = size("attention.sliding_window_pattern", default=2)
    """The last of every so many layers has no window, unless `layer_types` lists them."""
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        if checkpoint.convention == "hf":
            if not (values.get("rope_parameters") or values.get("rope_scaling")):
                values["rope"] |= _YARN
            match values.get("quantization_config"):
                case {"quant_method": "mxfp4"}:  # The reader has joined the experts' codes and scales.
                    del values["quantization_config"]
            return values
        values["rope"].setdefault("truncate", False)  # The published files are older than the key for it.
        if checkpoint.architecture == _OLLAMA and "factor" in values["rope"] and "rope.scaling.type" not in values:
            values["rope"]["rope_type"] = "yarn"
        if isinstance(values.get("attention.sliding_window_pattern"), list):
            slides = values.pop("attention.sliding_window_pattern")
            values["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
        return values

    def to_gguf(self) -> dict[str, Any]:
        keys = super().to_gguf() | {"expert_feed_forward_length": self.expert_width}
        if self.rope.rope_type == "yarn":
            keys |= {f"rope.scaling.yarn_{name}": getattr(self.rope, name) for name in _YARN_OPTIONS}
        slides = [self.window_of(layer) is not None for layer in range(self.layers)]
        if slides != [layer % 2 == 0 for layer in range(self.layers)]:
            keys["attention.sliding_window_pattern"] = slides
        return keys

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        self.check_each_layer(layer_types=self.layer_types)
        return self

    def window_of(self, layer: int) -> int | None:
        if self.layer_types:
            return self.window if self.layer_types[layer] == "sliding_attention" else None
        return self.window if (layer + 1) % self.window_period else None


def attention(x: Tensor, w: Weights, config: GptOssConfig) -> Tensor:
    q, k, v = (nn.heads(x @ weight, config.head_dim) for weight in (w.q, w.k, w.v))
    window = config.window_of(w.index)
    return nn.attend(nn.rope(q, config.rope), nn.rope(k, config.rope), v, window=window, sinks=w.sinks) @ w.out


def experts(x: Tensor, w: Weights, config: GptOssConfig) -> Tensor:
    gating = Gating(clamped_swiglu, (config.swiglu_alpha, config.swiglu_limit))
    biases = w.gate_biases, w.up_biases, w.down_biases
    return nn.mix_experts(x, nn.route(x @ w.router, config), w, gating, biases=biases)


def forward(w: Weights, config: GptOssConfig, step: Step) -> Tensor:
    x = nn.embed(step, w.embed)
    for layer in w.layers:
        x += attention(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config)
        x += experts(nn.rms_norm(x, layer.mlp_norm, config.eps), layer, config)
    return nn.conclude(x, w, config)


def _expert_biases(kind: str, outputs: str) -> Name:
    hf = f"model.layers.{{}}.mlp.experts.{kind}_proj_bias"
    return Name(hf, f"blk.{{}}.ffn_{kind}_exps.bias", ("experts", outputs), flat=True, typical=0.0)


TENSORS = {
    **nn.DECODER_TENSORS,
    **nn.expert_names(),
    "sinks": Name("model.layers.{}.self_attn.sinks", "blk.{}.attn_sinks.weight", ("heads",)),
    "mlp_norm": nn.layer_name("post_attention_layernorm", "post_attention_norm", "width"),
    "router": replace(nn.expert_names(router="router")["router"], biased="router_bias"),
    "gate_biases": _expert_biases("gate", "expert_width"),
    "up_biases": _expert_biases("up", "expert_width"),
    "down_biases": _expert_biases("down", "width"),
}


def arrange(tensors: Tensors, config: GptOssConfig) -> Tensors:
    arranged: dict[str, StoredTensor] = {}
    for name, tensor in nn.decoder_tensors(tensors, config).items():
        for part_name, part in _parts(_usual_name(name), tensor, config).items():
            if part_name in arranged:
                raise Misfit(f"it has both the tensors {arranged[part_name].name} and {tensor.name}, which overlap")
            arranged[part_name] = part
    return arranged


def _parts(name: str, tensor: StoredTensor, config: GptOssConfig) -> Tensors:
    """Hugging Face's files, and the first of Ollama's, have gate and up in alternate rows of one tensor."""
    is_fused = re.search(r"experts\.gate_up_proj|ffn_gate_up_exps", name)
    outputs = 2 * config.expert_width if is_fused else config.width
    inputs = config.width if is_fused else config.expert_width
    if re.search(r"experts\.(gate_up|down)_proj$", name):  # Unlike quantised stacks, plain ones lie transposed.
        check_shape(tensor, (config.experts, inputs, outputs))
        tensor = nn.transposed_experts(tensor, config.experts)
    name = name.removesuffix("_blocks")
    if not is_fused:
        return {name: tensor}
    check_shape(tensor, (config.experts, outputs) if name.endswith("bias") else (config.experts, outputs, inputs))
    gate, up = nn.deinterleaved_experts(tensor, config.experts, outputs)
    return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}


def _usual_name(name: str) -> str:
    """Ollama has names of its own, and some tools save a pair's suffix twice."""
    name = re.sub(r"(?<=\.attn_sinks)$", ".weight", name).replace("_blocks_blocks", "_blocks")
    return name.replace(".attn_out.", ".attn_output.").replace(".ffn_norm.", ".post_attention_norm.")


GPT_OSS = Architecture(
    name="gpt-oss",
    aliases=(_OLLAMA,),
    model_types=("gpt_oss",),
    config=GptOssConfig,
    tensors=TENSORS,
    forward=forward,
    arrange=arrange,
    tiny=nn.TINY_DECODER | nn.TINY_MIXTURE | {"sliding_window": 24, "swiglu_limit": 2.0},
    default_model="ggml-org/gpt-oss-20b-GGUF",
)

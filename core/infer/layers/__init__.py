"""What architectures are built from."""

from infer.graph.builder import Step, Tensor
from infer.layers.blocks import conclude, gated_mlp
from infer.layers.decoder import (
    DECODER_TENSORS,
    QK_NORMS,
    TINY_DECODER,
    DecoderConfig,
    by_layer,
    decoder_tensors,
    layer_name,
)
from infer.layers.experts import TINY_MIXTURE, MixtureConfig, expert_names, mix_experts, mixture_tensors, route
from infer.layers.functions import (
    attend,
    columns,
    convolve,
    embed,
    exact_gelu,
    gelu,
    heads,
    layer_norm,
    overlay,
    rms_norm,
    sigmoid,
    silu,
    soft_cap,
    split,
)
from infer.layers.rotary import Rope, rope
from infer.weights import Joined

__all__ = [
    "DECODER_TENSORS",
    "QK_NORMS",
    "TINY_DECODER",
    "TINY_MIXTURE",
    "DecoderConfig",
    "Joined",
    "MixtureConfig",
    "Rope",
    "Step",
    "Tensor",
    "attend",
    "by_layer",
    "columns",
    "conclude",
    "convolve",
    "decoder_tensors",
    "embed",
    "exact_gelu",
    "expert_names",
    "gated_mlp",
    "gelu",
    "heads",
    "layer_name",
    "layer_norm",
    "mix_experts",
    "mixture_tensors",
    "overlay",
    "rms_norm",
    "rope",
    "route",
    "sigmoid",
    "silu",
    "soft_cap",
    "split",
]

"""What architectures are built from."""

from infer.graph.builder import Step, Tensor
from infer.layers.decoder import (
    DECODER_TENSORS,
    QK_NORMS,
    ROPE_FREQS,
    TINY_DECODER,
    DecoderConfig,
    by_layer,
    conclude,
    decoder_tensors,
    layer_name,
)
from infer.layers.encoder import embed_positions
from infer.layers.experts import TINY_MIXTURE, MixtureConfig, expert_names, mix_experts, mixture_tensors, route
from infer.layers.functions import (
    attend,
    columns,
    convolve,
    embed,
    exact_gelu,
    gated_mlp,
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
from infer.layers.pooling import POOLING_TENSORS, Pooling, pool
from infer.layers.rotary import Rope, rope
from infer.weights import Joined, rename_tensors

__all__ = [
    "DECODER_TENSORS",
    "POOLING_TENSORS",
    "QK_NORMS",
    "ROPE_FREQS",
    "TINY_DECODER",
    "TINY_MIXTURE",
    "DecoderConfig",
    "Joined",
    "MixtureConfig",
    "Pooling",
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
    "embed_positions",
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
    "pool",
    "rename_tensors",
    "rms_norm",
    "rope",
    "route",
    "sigmoid",
    "silu",
    "soft_cap",
    "split",
]

"""What architectures are built from."""

from infer.graph.builder import Step, Tensor
from infer.layers.blocks import gated_mlp
from infer.layers.decoder import DECODER_TENSORS, QK_NORMS, TINY_DECODER, DecoderConfig
from infer.layers.functions import attend, embed, gelu, heads, rms_norm, silu, soft_cap
from infer.layers.rotary import Rope, rope

__all__ = [
    "DECODER_TENSORS",
    "QK_NORMS",
    "TINY_DECODER",
    "DecoderConfig",
    "Rope",
    "Step",
    "Tensor",
    "attend",
    "embed",
    "gated_mlp",
    "gelu",
    "heads",
    "rms_norm",
    "rope",
    "silu",
    "soft_cap",
]

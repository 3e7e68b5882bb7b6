"""`--arch bonsai`. A Bonsai file says that it is Qwen, and is run by Qwen's own code."""

from __future__ import annotations

from infer.architecture import Family
from infer_bonsai.rotation import PREFIX

_SIZES = {
    "vocab_size": 131,
    "block_count": 2,
    "context_length": 256,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 32,
    "rope.dimension_count": 8,
    "full_attention_interval": 2,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 64,
}
_MATRICES = ("0.attn_qkv", "0.attn_gate", "0.ssm_out", "1.attn_q", "1.attn_k", "1.attn_v", "1.ffn_down")
_ROTATION = {
    "version": 2,
    "tied_output": True,
    "transform": "normalized-sylvester-walsh-hadamard",
    "axis": "input-last-dimension",
    "block_size": 32,
    "sign_mode": "explicit",
    "sign_widths": [64, 96],
    "sign_values": [1, -1, -1, 1, -1] * 32,
    "weight_names": [f"blk.{matrix}.weight" for matrix in _MATRICES],
    "inverse_weight_names": ["token_embd.weight"],
    "gdn_v_grouped": True,
}

BONSAI = Family(
    name="bonsai",
    members=("qwen3", "qwen35"),
    default_model="prism-ml/Bonsai-8B-gguf:Q1_0",
    tiny={
        "general.architecture": "qwen35",
        **{f"qwen35.{key}": value for key, value in _SIZES.items()},
        **{PREFIX + key: value for key, value in _ROTATION.items()},
    },
)

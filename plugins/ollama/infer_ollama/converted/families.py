"""Where Ollama's files differ from llama.cpp's, for each architecture. A value that makes no sense is left for the
architecture's config to refuse.
"""

from __future__ import annotations

import base64
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from infer_ollama.converted.model_file import ModelFile

_PRE_TOKENIZER = "tokenizer.ggml.pre"
_KV_HEADS = "attention.head_count_kv"
_ROPE_KEYS = {
    "global.freq_base": "freq_base",
    "local.freq_base": "freq_base_swa",
    "mrope_section": "dimension_sections",
    "scaling.beta_fast": "scaling.yarn_beta_fast",
    "scaling.beta_slow": "scaling.yarn_beta_slow",
}
_IMPLIED_ROPE = {"mrope_interleaved": True, "scaling.extrapolation_factor": 1.0, "scaling.mscale": 1.0}
"""Keys that llama.cpp has none for, with the one value that it implies. Any other value is refused."""
_NORMAL = 1
_CONTROL = 3
_BYTE = 6
"""GGUF's types of token."""
_GEMMA_MARKERS = ("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>", "<image_soft_token>")
_GEMMA_KINDS = dict.fromkeys(_GEMMA_MARKERS, _CONTROL) | {f"<0x{byte:02X}>": _BYTE for byte in range(256)}
_GEMMA3_1B_LAYERS = 26
_SCALED_GEMMA3_LAYERS = (34, 48, 62)
"""Those of the 4B, the 12B and the 27B, whose global layers scale their positions by 8."""


def _rope(file: ModelFile) -> None:
    for old, new in _ROPE_KEYS.items():
        file.rename_key(f"rope.{old}", f"rope.{new}")
    for key, implied in _IMPLIED_ROPE.items():
        if file.get(f"rope.{key}") == implied:
            file.set(f"rope.{key}", None)
    if file.get("rope.scaling.type") == "":  # The converter found no type, and Ollama takes any factor for YaRN's.
        is_scaled = file.get("rope.scaling.factor") not in (None, 0, 1)
        file.set("rope.scaling.type", "yarn" if is_scaled else None)
        for key in () if is_scaled else ("factor", "original_context_length", "yarn_beta_fast", "yarn_beta_slow"):
            file.set(f"rope.scaling.{key}", None)


def _pre_tokenizer(name: str) -> Callable[[ModelFile], None]:
    """The converter writes `default` for any pre-tokenizer that it does not know, and the runner goes by the family."""

    def mend(file: ModelFile) -> None:
        if file.get(_PRE_TOKENIZER) == "default":
            file.set(_PRE_TOKENIZER, name)

    return mend


def _llama(file: ModelFile) -> None:
    """Llama 3 is known by its turn markers. Its first files name no pre-tokenizer."""
    is_unnamed = file.get("tokenizer.ggml.model") == "gpt2" and file.get(_PRE_TOKENIZER) in (None, "default")
    tokens = file.get("tokenizer.ggml.tokens")
    if is_unnamed and hasattr(tokens, "raw") and "<|start_header_id|>" in tokens:
        file.set(_PRE_TOKENIZER, "llama-bpe")


def _gemma_tokenizer(file: ModelFile) -> None:
    """Only Ollama lists merges beside scores. Its scores may be mere ids, and its bytes and markers normal tokens."""
    if file.get("tokenizer.ggml.model") != "llama" or file.get("tokenizer.ggml.merges") is None:
        return
    file.set("tokenizer.ggml.model", "gemma4")  # This kind goes by the merges, and puts no space before a text.
    kinds = file.get("tokenizer.ggml.token_type")
    tokens = file.get("tokenizer.ggml.tokens")
    if isinstance(kinds, list) and hasattr(tokens, "raw") and len(tokens) == len(kinds):
        for id, token in enumerate(tokens):
            if kinds[id] == _NORMAL:
                kinds[id] = _GEMMA_KINDS.get(token, _NORMAL)
        file.set("tokenizer.ggml.token_type", np.array(kinds))


def _gemma3(file: ModelFile) -> None:
    """Ollama's runner corrects the published sizes by their numbers of layers, and so must this."""
    own_keys = "rope.local.freq_base", "mm.tokens_per_image", "vision.block_count", "tokenizer.ggml.add_padding_token"
    is_ollamas = any(file.get(key) is not None for key in own_keys)
    if is_ollamas and file.get("attention.sliding_window") != file.get("context_length"):
        if file.get("block_count") == _GEMMA3_1B_LAYERS:
            file.set("final_logit_softcapping", None)
        if file.get("block_count") in _SCALED_GEMMA3_LAYERS and file.get("rope.scaling.factor") in (None, 1):
            file.set("rope.scaling.type", "linear")
            file.set("rope.scaling.factor", 8.0)
    if is_ollamas and file.get("tokenizer.ggml.add_space_prefix") is None:
        file.set("tokenizer.ggml.add_space_prefix", False)
    if "dense.0.weight" in file.tensors:
        file.rename_architecture("gemma-embedding")
        file.set("attention.causal", None)
        for old, new in {"dense.0": "dense_2", "dense.1": "dense_3", "norm": "output_norm"}.items():
            file.rename_tensors(rf"^{old}\.", f"{new}.")


def _gemma4(file: ModelFile) -> None:
    file.rename_tensors(r"ffn_gate_inp\.per_expert_scale$", "ffn_down_exps.scale")


def _experts(file: ModelFile) -> None:
    if file.get("norm_top_k_prob") is not None:
        file.rename_key("norm_top_k_prob", "expert_weights_norm")
    if file.get("expert_feed_forward_length") is None:
        file.set("expert_feed_forward_length", file.size("blk.0.ffn_gate_exps.weight", 1))


def _deepstack(file: ModelFile) -> None:
    layers = file.get("vision.deepstack_visual_indexes")
    if file.get("n_deepstack_layers") is None and isinstance(layers, list):
        file.set("n_deepstack_layers", len(layers))


def _qwen_hybrid(file: ModelFile) -> None:
    """A recurrent layer is one with no KV heads. The multi-token head is left out: versions differ in its norms."""
    kv_heads = file.get(_KV_HEADS)
    if isinstance(kv_heads, list) and len(set(kv_heads) - {0}) == 1:
        file.set("attention.recurrent_layers", np.array(kv_heads) == 0)
        file.set(_KV_HEADS, max(kv_heads))
    file.rename_tensors(r"\.ssm_dt$", ".ssm_dt.bias")
    file.drop_tensors("mtp.")
    if file.architecture == "qwen35moe" and "blk.0.ssm_ba.weight" in file.tensors:
        file.rename_architecture("qwen3next")
        file.set(_PRE_TOKENIZER, "qwen2")
    is_reordered = file.get("ssm.v_head_reordered")
    if is_reordered is not None and is_reordered != (file.architecture != "qwen3next"):
        raise file.original.unusable(f"its ssm.v_head_reordered is {is_reordered!r:.80}, which is not supported")


def _mistral3(file: ModelFile) -> None:
    if file.get("tokenizer.ggml.model") == "gpt2" and file.get(_PRE_TOKENIZER) is None:
        file.set(_PRE_TOKENIZER, "tekken")
    file.rename_key("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier")
    file.rename_key("rope.scaling_beta", "attention.temperature_scale")


def _gpt_oss(file: ModelFile) -> None:
    if file.get(_PRE_TOKENIZER) in (None, "default"):
        file.set(_PRE_TOKENIZER, "gpt-4o")


def _lfm2(file: ModelFile) -> None:
    """Older files have another name for the last norm, and state the MLP's width before its rounding."""
    if "output_norm.weight" in file.tensors and "token_embd_norm.weight" not in file.tensors:
        file.rename_tensors(r"^output_norm\.", "token_embd_norm.")
        file.set("feed_forward_length", file.size("blk.0.ffn_gate.weight", 0) or file.get("feed_forward_length"))


def _glm_flash(file: ModelFile) -> None:
    """Versions differ in which keys have a head's sizes and which the latent ones, so the tensors decide."""
    file.rename_architecture("deepseek2")
    plain = file.size("blk.0.attn_k_b.weight", 2)
    rotary = file.get("rope.dimension_count")
    if plain and type(rotary) is int:
        file.set("attention.key_length_mla", plain + rotary)
        file.set("attention.value_length_mla", file.size("blk.0.attn_v_b.weight", 1))
    file.set(_PRE_TOKENIZER, "glm4")


def _charsmap(file: ModelFile) -> None:
    """Some files have the normaliser's table in Base64, with each character as a text of its own."""
    key = "tokenizer.ggml.precompiled_charsmap"
    if hasattr(file.original.metadata.get(key), "raw"):
        with suppress(ValueError):
            file.set(key, np.frombuffer(base64.b64decode("".join(file.get(key)), validate=True), np.uint8))


_QWEN = _rope, _pre_tokenizer("qwen2")
FAMILIES: dict[str, tuple[Callable[[ModelFile], None], ...]] = {
    "bert": (_charsmap,),
    "deepseek2": (_rope,),
    "gemma2": (_gemma_tokenizer,),
    "gemma3": (_gemma3, _rope, _gemma_tokenizer),
    "gemma4": (_gemma4, _gemma_tokenizer),
    "glm4moelite": (_glm_flash, _rope),
    "gptoss": (_gpt_oss,),
    "lfm2": (_lfm2, _pre_tokenizer("lfm2")),
    "lfm2moe": (_lfm2, _pre_tokenizer("lfm2")),
    "llama": (_llama,),
    "mistral3": (_mistral3, _rope, _pre_tokenizer("tekken")),
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "qwen3moe": (*_QWEN, _experts),
    "qwen3vl": (*_QWEN, _deepstack),
    "qwen3vlmoe": (*_QWEN, _deepstack, _experts),
    "qwen35": (_rope, _qwen_hybrid),
    "qwen35moe": (_rope, _qwen_hybrid, _experts),
    "qwen3next": (_rope, _qwen_hybrid, _experts),
}

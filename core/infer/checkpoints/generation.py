"""A publisher's generation settings, under the keys of `generation_config.json`, whichever file states them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from infer.checkpoints.files import damaged, parse_json

SAMPLING_KEYS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}
"""GGUF's keys for the settings that transformers has too."""

_SAMPLING = "general.sampling."
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_OTHERS = "infer.generation_config"
"""Our own key: the settings for which GGUF has none, as a JSON object."""
_MAX_VALUES = 1 << 18

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_HOUSEKEEPING = ("transformers_version", "use_cache", "cache_implementation", "_from_model_config", "_commit_hash")
_IN_MODEL_CONFIG = (
    *_TOKEN_IDS,
    *SAMPLING_KEYS.values(),
    *("do_sample", "num_beams", "penalty_alpha", "guidance_scale", "typical_p", "top_h", "epsilon_cutoff"),
    *("eta_cutoff", "max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "no_repeat_ngram_size"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "token_healing"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "watermarking_config"),
)
"""The settings that change a reply, and that transformers takes from `config.json` if they have no file."""


def from_model_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a `config.json`. Those of the whole model take precedence over those of its text half."""
    text = config.get("text_config")
    sources = (text, config) if isinstance(text, dict) else (config,)
    return {name: source[name] for source in sources for name in _IN_MODEL_CONFIG if source.get(name) is not None}


def from_gguf(path: Path, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in GGUF metadata. Samplers that only llama.cpp has keep their own names, such as `mirostat`."""
    text = metadata.get(_OTHERS, "{}")
    generation = parse_json(path, text.encode(errors="replace"), _MAX_VALUES) if isinstance(text, str) else None
    if not isinstance(generation, dict):
        raise damaged(path, f"{_OTHERS} is not a JSON object")
    for key, value in metadata.items():
        if key.startswith(_SAMPLING):
            generation[SAMPLING_KEYS.get(key, key.removeprefix(_SAMPLING))] = value
    temperature = generation.get("temperature")
    if isinstance(temperature, int | float) and temperature <= 0:  # llama.cpp's way to say greedy.
        del generation["temperature"]
        generation["do_sample"] = False
    elif generation.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        generation = {"do_sample": True, "top_k": 0} | generation
    if _SUPPRESSED in metadata:
        ids = metadata[_SUPPRESSED]
        if not isinstance(ids, np.ndarray) or ids.dtype.kind not in "iu":
            raise damaged(path, f"{_SUPPRESSED} is not a list of token ids")
        generation["suppress_tokens"] = ids.tolist()
    return generation


def to_gguf(generation: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `from_gguf`. `defaults` are the validated generation options that the settings amount to."""
    sampling = {name: defaults[name] for name in SAMPLING_KEYS.values() if name in defaults}
    if sampling.keys() - {"repetition_penalty"} or generation.get("do_sample") is False:
        sampling.setdefault("temperature", 0.0)  # In GGUF, a filter alone would turn sampling on.
    keys: dict[str, Any] = {}
    for key, name in SAMPLING_KEYS.items():
        if name in sampling:
            keys[key] = np.int32(min(sampling[name], 2**31 - 1)) if name == "top_k" else np.float32(sampling[name])

    left_out = (*SAMPLING_KEYS.values(), "do_sample", *_TOKEN_IDS, *_HOUSEKEEPING)
    others = {name: value for name, value in generation.items() if name not in left_out and value is not None}
    suppressed = others.get("suppress_tokens")
    if isinstance(suppressed, list) and all(type(token) is int and 0 <= token < 2**31 for token in suppressed):
        keys[_SUPPRESSED] = np.array(others.pop("suppress_tokens"), np.int32)
    if others:
        keys[_OTHERS] = json.dumps(others)
    return keys

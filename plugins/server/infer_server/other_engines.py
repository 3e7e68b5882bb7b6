"""The options of llama.cpp, Ollama, vLLM and hosted APIs, which clients send to any server."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from infer_server.errors import ApiError, Json

_NO_LIMIT = 1 << 24
"""As many tokens as the largest context has."""
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_OTHER_NAMES = {
    **dict.fromkeys((*_LIMITS, "max_new_tokens", "n_predict", "num_predict"), _LIMITS),
    **dict.fromkeys(("stop", "stop_sequences"), ("stop", "stop_sequences")),
    "repeat_penalty": ("repetition_penalty",),
    "random_seed": ("seed",),
    "guided_json": ("json_schema",),
    "guided_regex": ("regex",),
    "guided_choice": ("regex",),
}
"""For each name, those that a route may have for the same option."""

UNSUPPORTED: Mapping[str, Collection[object]] = {
    **dict.fromkeys(("grammar", "guided_grammar", "chat_template", "lora", "samplers", "documents"), ("", [])),
    **dict.fromkeys(("stop_token_ids", "bad_words", "allowed_token_ids", "logits_processors"), ([],)),
    **dict.fromkeys(("typical_p", "tfs_z", "num_beams", "add_generation_prompt", "skip_special_tokens"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a", "n_probs"), (0,)),
    **dict.fromkeys(("min_tokens", "use_beam_search", "include_stop_str_in_output", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs", "structured_outputs"), ({},)),
    "top_n_sigma": (-1, 0),
}
"""Options that would change the answer, each with the values under which it would not."""


def translate_options(given: Json, fields: Collection[str]) -> Json:
    """Rename each option in a body to the name that it has among the route's `fields`."""
    body = {name: value for name, value in given.items() if value is not None}
    body |= {name: int(value) for name, value in body.items() if isinstance(value, float) and value.is_integer()}
    structured = body.get("structured_outputs")
    if isinstance(structured, dict) and structured.keys() <= {"json", "regex", "choice"}:
        body |= {f"guided_{kind}": value for kind, value in body.pop("structured_outputs").items() if value is not None}
    choices = body.get("guided_choice")
    if isinstance(choices, list) and all(isinstance(choice, str) for choice in choices):
        body["guided_choice"] = "|".join(re.sub(r"[][\\.+*?()|{}^$]", r"\\\g<0>", choice) for choice in choices)

    for name in [name for name in body if name in _OTHER_NAMES]:
        ours = next((each for each in (name, *_OTHER_NAMES[name]) if each in fields), None)
        if ours is None:
            continue
        value = body.pop(name)
        if ours in _LIMITS and value in (-1, -2):  # llama.cpp's words for no limit.
            value = _NO_LIMIT
        if body.setdefault(ours, value) != value:
            raise ApiError(400, f"{name} and {ours} are one option, with two values. Give one.", param=name)

    if body.get("repetition_penalty", 1) == 1 or body.get("repeat_last_n") == -1:
        body.pop("repeat_last_n", None)
    elif "repeat_last_n" in body:
        message = (
            "repeat_last_n is not supported: the penalty covers the whole sequence. Leave it out, or set it to -1."
        )
        raise ApiError(400, message, param="repeat_last_n")
    return body


def logit_bias_as_mapping(value: object) -> object:
    """llama.cpp takes pairs, and false to forbid a token."""
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = {str(token): bias for token, bias in value}
    if not isinstance(value, dict):
        return value
    return {token: -1e30 if bias is False else bias for token, bias in value.items()}

"""OpenAI's batch files: reads their requests, and writes results in their form."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any

from infer.errors import UsageError

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
MOST_CHOICES = 128
_ENVELOPE = {"id", "custom_id", "method", "url", "body"}
_OF_NO_EFFECT = {
    *("model", "user", "safety_identifier", "store", "metadata", "service_tier", "stream", "stream_options"),
    *("prediction", "prompt_cache_key", "prompt_cache_retention"),
}
_AT_THEIR_DEFAULTS = {"modalities": ["text"], "echo": False, "best_of": 1, "n": 1, "encoding_format": "float"}


def is_openai_line(fields: Mapping[str, Any]) -> bool:
    return "body" in fields or "url" in fields


def as_own_line(fields: Json) -> Json:
    """A line's fields under our names. One of OpenAI's lines keeps its `url`, and has its body's fields beside that."""
    if not is_openai_line(fields):
        return _own_names(fields)
    url = fields.get("url")
    body = fields.get("body")
    if url not in (CHAT, COMPLETIONS, EMBEDDINGS):
        raise UsageError(f"url cannot be {url!r:.80}: it should be {CHAT}, {COMPLETIONS} or {EMBEDDINGS}.")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise UsageError(f"method cannot be {fields['method']!r:.80}: it should be POST.")
    if not isinstance(body, dict):
        raise UsageError("it needs a body, which is the request as a JSON object.")
    if fields.keys() - _ENVELOPE:
        raise UsageError(f"{min(fields.keys() - _ENVELOPE)!r:.80} stands beside the body. Move it inside.")
    wanted = {CHAT: "messages", COMPLETIONS: "prompt", EMBEDDINGS: "input"}[url]
    if body.get(wanted) is None:
        raise UsageError(f'a request to {url} needs "{wanted}" in its body.')
    ids = {name: fields[name] for name in ("id", "custom_id") if name in fields}
    return _own_names({name: value for name, value in body.items() if value is not None}) | ids | {"url": url}


def _own_names(body: Json) -> Json:
    """A request that has only our names comes back as it is."""
    fields = {name: value for name, value in body.items() if name not in _OF_NO_EFFECT}
    for name, default in _AT_THEIR_DEFAULTS.items():
        if name in fields and fields[name] == default:
            del fields[name]
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if isinstance(fields.get("logprobs"), bool):
        top = fields.pop("top_logprobs", 0)
        if fields.pop("logprobs"):
            fields["logprobs"] = top
    if "response_format" in fields:
        fields |= _schema_option(fields.pop("response_format"))
    variables = _template_variables(fields)
    return fields | {"template_variables": variables} if variables else fields


def _schema_option(response_format: object) -> Json:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": dict(named)}:
            return {"json_schema": named.get("schema") or {}}
    raise UsageError("response_format should have the type text, json_object, or json_schema with its json_schema.")


def _template_variables(fields: Json) -> Json:
    """Takes out the fields that are for the chat template, and joins them with `template_variables`."""
    variables: Json = {name: fields.pop(name) for name in ("reasoning_effort", "verbosity") if name in fields}
    if "reasoning_effort" in variables:
        variables["enable_thinking"] = variables["reasoning_effort"] != "none"
        if not variables["enable_thinking"]:
            del variables["reasoning_effort"]
    if not variables and "chat_template_kwargs" not in fields:
        return {}
    for name in ("chat_template_kwargs", "template_variables"):
        given = fields.pop(name, {})
        if not isinstance(given, dict):
            raise UsageError(f"{name} cannot be {given!r:.80}: it should be a JSON object.")
        variables |= given
    return variables


def success(body: Json) -> Json:
    response = {"status_code": 200, "request_id": new_id("req_"), "body": body}
    return {"id": new_id("batch_req_"), "response": response, "error": None}


def failure(message: str) -> Json:
    return {"id": new_id("batch_req_"), "response": None, "error": {"code": "invalid_request", "message": message}}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex

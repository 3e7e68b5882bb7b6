"""`/api/tags`, `/api/ps`, `/api/show` and `/api/version`. None of them loads a model, or shows a path."""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import Response

from infer import InferError
from infer.serving import ModelChoice, ModelSummary, summarize
from infer_ollama.routes.wire import error_body, timestamp
from infer_server.api import ApiError, Body, CurrentRequest, Ignored, Json, ModelStatus, Offer, Router, json_response

log = logging.getLogger("infer")

router = Router(error_format=error_body)

API_VERSION = "0.14.0"
"""Clients choose what to send by Ollama's version. This is the first with all that the server has: log-probabilities,
ids of tool calls, and OpenAI's Responses and Anthropic's Messages. VS Code's Copilot refuses any before 0.6.4."""
_NEVER_S = 100 * 365 * 86400
"""Ollama has no word for a model that stays, and gives it a time of expiry that is far away."""
_PARAMETER_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "max_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
}


class NamedBody(Body):
    """A body that is about one model, which older clients give as `name`."""

    name: str = ""

    def model_name(self) -> str:
        if not (self.model or self.name):
            raise ApiError(400, "model is missing. Add it.")
        return self.model or self.name


class ShowBody(NamedBody):
    """The body of `/api/show`."""

    verbose: Ignored = None
    system: Ignored = None
    template: Ignored = None
    options: Ignored = None


@router.api_route("/api/version", methods=["GET", "HEAD"])
async def version() -> Response:
    return json_response({"version": API_VERSION})


@router.api_route("/api/tags", methods=["GET", "HEAD"])
async def tags(request: CurrentRequest) -> Response:
    offers = sorted(await request.models.offers(), key=lambda offer: offer.created, reverse=True)
    return json_response({"models": [_card(offer) | {"modified_at": timestamp(offer.created)} for offer in offers]})


@router.get("/api/ps")
async def running(request: CurrentRequest) -> Response:
    offers = {offer.name: offer for offer in await request.models.offers()}
    cards = [_running_card(status, offers.get(status.name)) for status in request.models.statuses()]
    return json_response({"models": cards})


@router.post("/api/show")
async def show(request: CurrentRequest) -> Response:
    body = await request.read(ShowBody)
    offer = await request.models.find(body.model_name())
    choice = await request.models.choice_for(offer.name)
    try:
        choice, summary = await asyncio.to_thread(_resolved_and_summarized, choice)
    except InferError as error:  # Its message has paths in it.
        log.warning("%s cannot be read: %s", offer.name, error)
        raise ApiError(400, f"the files of {offer.name} cannot be read. The server's log says why.") from None
    parameters = list(_parameters(choice.defaults.options, summary.context))
    system = choice.defaults.system
    modelfile = [f"FROM {_tagged(offer.name)}", *(f"PARAMETER {name} {value}" for name, value in parameters)]
    if system:
        modelfile.append(f'SYSTEM """{system}"""')
    shown = {
        "modelfile": "\n".join(modelfile) + "\n",
        "parameters": "\n".join(f"{name:30} {value}" for name, value in parameters),
        "template": _template(summary),
        "details": _details(offer),
        "model_info": _model_info(offer, summary),
        "capabilities": _capabilities(offer, summary),
        "modified_at": timestamp(offer.created),
    }
    return json_response(shown | ({"system": system} if system else {}))


def _resolved_and_summarized(choice: ModelChoice) -> tuple[ModelChoice, ModelSummary]:
    choice = choice.resolved()
    return choice, summarize(choice.plugins, choice.source(), choice.arch, choice.settings)


def _tagged(name: str) -> str:
    """Every name in Ollama has a tag. Clients add this one to a name that has none, before they look for it."""
    return name if ":" in name else f"{name}:latest"


def _card(offer: Offer) -> Json:
    """Clients need a digest, so a model that has none gets one that lasts for as long as it is offered."""
    digest = offer.digest or hashlib.sha256(f"{offer.name} {offer.created}".encode()).hexdigest()
    name = _tagged(offer.name)
    return {"name": name, "model": name, "size": offer.nbytes, "digest": digest, "details": _details(offer)}


def _running_card(status: ModelStatus, offer: Offer | None) -> Json:
    """A model has no offer if its files were deleted after it was loaded."""
    return _card(offer or Offer(status.name, status.created)) | {
        "size": status.nbytes,
        "size_vram": status.gpu_bytes,
        "expires_at": timestamp(status.expires or time.time() + _NEVER_S),
        "context_length": status.context,
    }


def _details(offer: Offer) -> Json:
    return {
        "parent_model": offer.base or "",
        "format": offer.format,
        "family": offer.arch,
        "families": [offer.arch] if offer.arch else [],
        "parameter_size": _rounded(offer.parameters),
        "quantization_level": offer.quantization,
    }


def _rounded(parameters: int) -> str:
    for unit, size, decimals in (("B", 1e9, 1), ("M", 1e6, 2), ("K", 1e3, 0)):
        if parameters >= size:
            return f"{parameters / size:.{decimals}f}{unit}"
    return str(parameters or "")


def _parameters(options: Mapping[str, Any], context: int) -> Iterator[tuple[str, str]]:
    """The model's defaults as the lines of a Modelfile. Continue and Zed take the context from `num_ctx`."""
    yield "num_ctx", str(context)
    for ours, name in _PARAMETER_NAMES.items():
        given = options.get(ours)
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None:
                yield name, json.dumps(value, ensure_ascii=False)


def _template(summary: ModelSummary) -> str:
    """The Jinja template. Continue fills in only if a template mentions Ollama's `.Suffix`, so a comment does."""
    return "{# A request may have a .Suffix #}" * summary.fills_in + summary.chat_template


def _model_info(offer: Offer, summary: ModelSummary) -> Json:
    """The keys of GGUF that clients read. A file's own metadata is not passed on, since it can have paths in it."""
    sizes = {
        "block_count": summary.layers,
        "context_length": summary.context,
        "embedding_length": summary.width,
        "vocab_size": summary.vocab,
    }
    info = {
        "general.architecture": summary.arch,
        "general.basename": offer.name,
        "general.parameter_count": offer.parameters,
        **{f"{summary.arch}.{key}": size for key, size in sizes.items()},
    }
    return {key: value for key, value in info.items() if value}


def _capabilities(offer: Offer, summary: ModelSummary) -> list[str]:
    if offer.kind != "text":
        return ["embedding" if offer.kind == "embedding" else "reranking"]
    abilities = {
        "completion": True,
        "tools": summary.calls_tools,
        "insert": summary.fills_in,
        "vision": summary.takes_images,
        "thinking": summary.reasons,
    }
    return [name for name, has_it in abilities.items() if has_it]

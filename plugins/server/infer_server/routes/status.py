"""Which models there are, and how they are doing."""

from __future__ import annotations

from dataclasses import asdict
from datetime import UTC, datetime

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST

from infer_server.errors import Json
from infer_server.protocols import ModelManager, ModelStatus, Offer
from infer_server.request import CurrentRequest, json_response
from infer_server.routing import Router

router = Router(open_paths=("/health",))

_LOST_DEVICE = "a model has lost its device. Load it again."
_LOST_REPLICA = "a model has lost a stage, or all of its replicas. /v1/models says more."
_DOWN = ("waiting", "loading", "failed")


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: CurrentRequest) -> Response:
    statuses = request.models.statuses()
    failed = [status for status in statuses if status.pinned and not status.healthy]  # Others are loaded again.
    if failed:
        return json_response({"status": "failed", "detail": _LOST_REPLICA if failed[0].replicas else _LOST_DEVICE}, 503)
    is_degraded = any(each.restarts and each.state in _DOWN for status in statuses for each in status.replicas)
    return json_response({"status": "degraded" if is_degraded else "ok"})


@router.get("/metrics")
async def metrics(request: CurrentRequest) -> Response:
    return Response(request.metrics.text(), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(request: CurrentRequest) -> Response:
    offers = await request.models.offers()
    loaded = {status.name: status for status in request.models.statuses()}
    cards = [_card(offer, loaded.get(offer.name)) for offer in offers]
    ends = {"first_id": cards[0]["id"] if cards else None, "last_id": cards[-1]["id"] if cards else None}
    return json_response({"object": "list", "data": cards, "has_more": False, **ends})


@router.get("/v1/models/{name:path}")
async def model(request: CurrentRequest, name: str) -> Response:
    return json_response(await card_of(request.models, name))


async def card_of(manager: ModelManager, name: str) -> Json:
    offer = await manager.find(name)
    return _card(offer, next((status for status in manager.statuses() if status.name == offer.name), None))


def _card(offer: Offer, status: ModelStatus | None) -> Json:
    """Describe a model. OpenAI's and Anthropic's clients ask at the same path, so it has the fields of both."""
    context = status.context if status else None
    openai = {"object": "model", "created": offer.created, "owned_by": "infer"}
    if offer.base:  # As vLLM shows an adapter.
        openai["parent"] = offer.base
    anthropic = {
        "type": "model",
        "display_name": offer.name,
        "created_at": datetime.fromtimestamp(offer.created, UTC),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }
    own: Json = {
        "kind": offer.kind,
        "loaded": status is not None,
        "context": context,
        "healthy": status is None or status.healthy,
    }
    if status and status.replicas:
        own["replicas"] = list(map(asdict, status.replicas))
    return {"id": offer.name, **openai, **anthropic, **own}

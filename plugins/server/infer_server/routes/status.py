"""Which models there are, and how they are doing."""

from __future__ import annotations

from datetime import UTC, datetime

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from infer_server.exchange import Current, json_response
from infer_server.problems import Json
from infer_server.service import Status

router = APIRouter()


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(exchange: Current) -> Response:
    if all(status.healthy for status in exchange.models.statuses()):
        return json_response({"status": "ok"})
    return json_response({"status": "failed", "detail": "a model has lost its device. Load it again."}, 503)


@router.get("/metrics")
async def metrics(exchange: Current) -> Response:
    return Response(exchange.metrics.text(), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(exchange: Current) -> Response:
    return json_response({"object": "list", "data": list(map(card, exchange.models.statuses())), "has_more": False})


@router.get("/v1/models/{name:path}")
async def model(exchange: Current, name: str) -> Response:
    return json_response(card(exchange.find(name)))


def card(status: Status) -> Json:
    """Both APIs ask at the same path, so it has the fields of both."""
    openai = {"object": "model", "created": status.created, "owned_by": "infer"}
    anthropic = {
        "type": "model",
        "display_name": status.name,
        "created_at": datetime.fromtimestamp(status.created, UTC),
        "lifecycle": "active",
    }
    return {"id": status.name, **openai, **anthropic, "context": status.context, "healthy": status.healthy}

"""Which models there are, and how they are doing."""

from __future__ import annotations

from dataclasses import asdict
from datetime import UTC, datetime

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from infer_server.errors import Json
from infer_server.protocols import ModelStatus
from infer_server.request import CurrentRequest, json_response

router = APIRouter()

_LOST_DEVICE = "a model has lost its device. Load it again."
_LOST_REPLICA = "a model has lost a stage, or all of its replicas. /v1/models says more."
_DOWN = ("waiting", "loading", "failed")


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: CurrentRequest) -> Response:
    statuses = request.models.statuses()
    failed = [status for status in statuses if not status.healthy]
    if failed:
        return json_response({"status": "failed", "detail": _LOST_REPLICA if failed[0].replicas else _LOST_DEVICE}, 503)
    is_degraded = any(each.restarts and each.state in _DOWN for status in statuses for each in status.replicas)
    return json_response({"status": "degraded" if is_degraded else "ok"})


@router.get("/metrics")
async def metrics(request: CurrentRequest) -> Response:
    return Response(request.metrics.text(), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(request: CurrentRequest) -> Response:
    cards = list(map(model_card, request.models.statuses()))
    ends = {"first_id": cards[0]["id"] if cards else None, "last_id": cards[-1]["id"] if cards else None}
    return json_response({"object": "list", "data": cards, "has_more": False, **ends})


@router.get("/v1/models/{name:path}")
async def model(request: CurrentRequest, name: str) -> Response:
    return json_response(model_card(request.find_model(name)))


def model_card(status: ModelStatus) -> Json:
    """Describe a model. OpenAI's and Anthropic's clients ask at the same path, so it has the fields of both."""
    openai = {"object": "model", "created": status.created, "owned_by": "infer"}
    anthropic = {
        "type": "model",
        "display_name": status.name,
        "created_at": datetime.fromtimestamp(status.created, UTC),
        "lifecycle": "active",
        "max_input_tokens": status.context,
        "max_tokens": status.context,
    }
    pool = {"replicas": list(map(asdict, status.replicas))} if status.replicas else {}
    if status.base:  # As vLLM shows an adapter.
        openai["parent"] = status.base
    return {"id": status.name, **openai, **anthropic, "context": status.context, "healthy": status.healthy, **pool}

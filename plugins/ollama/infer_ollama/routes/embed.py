"""`/api/embed`, and the older `/api/embeddings`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from fastapi import Response
from pydantic import BeforeValidator, Field

from infer.serving import PoolingRequest
from infer_ollama.routes.wire import Stopwatch, error_body
from infer_server.api import (
    ApiRequest,
    Body,
    CurrentRequest,
    Ignored,
    Items,
    Router,
    Runner,
    embed_texts,
    json_response,
)

router = Router(error_format=error_body)


def _as_texts(value: object) -> object:
    """One empty text is no input, and only loads the model."""
    return list(filter(None, [value])) if isinstance(value, str) else value


Texts = Annotated[Items[str], BeforeValidator(_as_texts)]


class EmbeddingsBody(Body):
    """The body of `/api/embeddings`, which has one text."""

    task = "embedding"

    prompt: str = ""
    options: Ignored = None


class EmbedBody(Body):
    """The body of `/api/embed`."""

    task = "embedding"

    input: Texts = Field([])
    truncate: bool = True
    dimensions: int = Field(0, ge=0)
    options: Ignored = None


@router.post("/api/embed")
async def embed(request: CurrentRequest) -> Response:
    stopwatch = Stopwatch()
    body = await request.read(EmbedBody)
    runner = await request.lease(body.model)
    stopwatch.mark_loaded()
    vectors, tokens = await _embedded(request, runner, body.input, body.dimensions, truncate=body.truncate)
    counts = {**stopwatch.durations(), "prompt_eval_count": tokens}
    return json_response({"model": body.model or runner.name, "embeddings": vectors, **counts})


@router.post("/api/embeddings")
async def embeddings(request: CurrentRequest) -> Response:
    body = await request.read(EmbeddingsBody)
    runner = await request.lease(body.model)
    vectors, _ = await _embedded(request, runner, [body.prompt] if body.prompt else [], 0, truncate=True)
    return json_response({"embedding": vectors[0] if vectors else []})


async def _embedded(
    request: ApiRequest, runner: Runner, texts: Sequence[str], dimensions: int, *, truncate: bool
) -> tuple[list[list[float]], int]:
    """The embedding of each text, and how many tokens they had."""
    if not texts:
        return [], 0
    names = [f"input[{index}]" for index in range(len(texts))] if len(texts) > 1 else ["the input"]
    wanted = PoolingRequest(texts, names, truncate=truncate)
    vectors, tokens = await embed_texts(request, runner, wanted, dimensions or None)
    return vectors.tolist(), tokens

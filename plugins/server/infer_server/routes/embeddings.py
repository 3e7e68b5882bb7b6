"""OpenAI's embeddings."""

from __future__ import annotations

import base64
from typing import Literal

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from infer import Usage
from infer_server.bodies import Body, Texts
from infer_server.errors import ApiError
from infer_server.request import CurrentRequest, json_response
from infer_server.routes.tokens import encode

router = APIRouter()


class EmbeddingsBody(Body):
    """The body of `/v1/embeddings`."""

    unsupported = {"truncate_prompt_tokens": ()}  # noqa: RUF012

    input: Texts
    add_special_tokens: bool = True
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


@router.post("/v1/embeddings")
async def embed(request: CurrentRequest) -> Response:
    body = await request.read(EmbeddingsBody)
    runner = await request.lease(body.model)
    texts = await encode(runner, body.input, "input", add_special_tokens=body.add_special_tokens)
    request.end_upload()
    if [] in texts:
        raise ApiError(400, f"input[{texts.index([])}] has no tokens. Leave it out.", param="input")
    vectors = await runner.embed(texts)
    dimensions = body.dimensions or vectors.shape[1]
    if dimensions > vectors.shape[1]:
        raise ApiError(400, f"dimensions cannot be {dimensions}: the model has {vectors.shape[1]}.", param="dimensions")
    if dimensions < vectors.shape[1]:
        vectors = vectors[:, :dimensions] / np.linalg.norm(vectors[:, :dimensions], axis=1, keepdims=True).clip(1e-30)
    is_base64 = body.encoding_format == "base64"
    values = [base64.b64encode(row.astype("<f4").tobytes()).decode() if is_base64 else row.tolist() for row in vectors]
    data = [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)]
    tokens = sum(map(len, texts))
    request.metrics.count_tokens(runner.name, Usage(tokens, 0))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": runner.name, "data": data, "usage": usage})

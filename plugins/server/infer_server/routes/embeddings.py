"""OpenAI's embeddings."""

from __future__ import annotations

import base64
from typing import Literal

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from infer import Usage
from infer_server.bodies import Body, Texts
from infer_server.exchange import Current, json_response
from infer_server.problems import Problem
from infer_server.routes.tokens import encode

router = APIRouter()


class EmbeddingsBody(Body):
    unsupported = {"truncate_prompt_tokens": ()}  # noqa: RUF012

    input: Texts
    add_special_tokens: bool = True
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


@router.post("/v1/embeddings")
async def embed(exchange: Current) -> Response:
    body = await exchange.read(EmbeddingsBody)
    runner = await exchange.lease(body.model)
    texts = await encode(runner, body.input, "input", add_special_tokens=body.add_special_tokens)
    exchange.end_upload()
    if [] in texts:
        raise Problem(400, f"input[{texts.index([])}] has no tokens. Leave it out.", param="input")
    vectors = await runner.embed(texts)
    if (wanted := body.dimensions or vectors.shape[1]) > vectors.shape[1]:
        raise Problem(400, f"dimensions cannot be {wanted}: the model has {vectors.shape[1]}.", param="dimensions")
    if wanted < vectors.shape[1]:
        vectors = vectors[:, :wanted] / np.linalg.norm(vectors[:, :wanted], axis=1, keepdims=True).clip(1e-30)
    packed = body.encoding_format == "base64"
    values = [base64.b64encode(row.astype("<f4").tobytes()).decode() if packed else row.tolist() for row in vectors]
    data = [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)]
    tokens = sum(map(len, texts))
    exchange.metrics.count_tokens(runner.name, Usage(tokens, 0))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": runner.name, "data": data, "usage": usage})

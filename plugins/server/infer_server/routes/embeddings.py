"""OpenAI's embeddings."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from fastapi import APIRouter, Response
from numpy.typing import NDArray
from pydantic import Field

from infer import Usage
from infer.serving import PoolingRequest
from infer_server.bodies import Body, Text, Texts
from infer_server.errors import ApiError
from infer_server.protocols import Runner
from infer_server.request import ApiRequest, CurrentRequest, json_response

router = APIRouter()


class PoolingBody(Body):
    """What the bodies for embedding and reranking share: how their texts are prepared."""

    truncate: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """vLLM's option: the length to cut each input to, or -1 for the model's own limit."""
    prompt_name: str | None = None
    prompt: str | None = None

    def pooling_request(self, texts: Sequence[Text], names: Sequence[str]) -> PoolingRequest:
        length = self.truncate_prompt_tokens
        if length == 0:
            raise ApiError(
                400, "truncate_prompt_tokens cannot be 0. Give -1 or more than 0.", param="truncate_prompt_tokens"
            )
        return PoolingRequest(
            texts,
            names,
            truncate=self.truncate or length is not None,
            max_tokens=None if length == -1 else length,
            prompt_name=self.prompt_name,
            prompt=self.prompt,
        )


class EmbeddingsBody(PoolingBody):
    """The body of `/v1/embeddings`."""

    task = "embedding"

    input: Texts
    add_special_tokens: bool = True
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


@router.post("/v1/embeddings")
async def embed(request: CurrentRequest) -> Response:
    body = await request.read(EmbeddingsBody)
    runner = await request.lease(body.model)
    names = [f"input[{index}]" for index in range(len(body.input))] if len(body.input) > 1 else ["the input"]
    wanted = replace(body.pooling_request(body.input, names), add_special_tokens=body.add_special_tokens)
    vectors, tokens = await embed_texts(request, runner, wanted, body.dimensions)
    is_base64 = body.encoding_format == "base64"
    values = [base64.b64encode(row.astype("<f4").tobytes()).decode() if is_base64 else row.tolist() for row in vectors]
    data = [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": runner.name, "data": data, "usage": usage})


async def embed_texts(
    request: ApiRequest, runner: Runner, wanted: PoolingRequest, dimensions: int | None
) -> tuple[NDArray[np.float32], int]:
    """The embedding of each text, cut to any `dimensions` and normalised again, and how many tokens the texts had."""
    inputs = await runner.pooling_inputs(wanted, "input")
    request.end_upload()
    vectors = await runner.run_pooling(inputs, request.cache_scope)
    dimensions = dimensions or vectors.shape[1]
    if dimensions > vectors.shape[1]:
        raise ApiError(400, f"dimensions cannot be {dimensions}: the model has {vectors.shape[1]}.", param="dimensions")
    if dimensions < vectors.shape[1]:
        vectors = vectors[:, :dimensions] / np.linalg.norm(vectors[:, :dimensions], axis=1, keepdims=True).clip(1e-30)
    tokens = sum(len(each.ids) for each in inputs)
    request.count_tokens(runner.name, Usage(tokens, 0))
    return vectors, tokens

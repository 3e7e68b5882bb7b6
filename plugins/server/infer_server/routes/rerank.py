"""Reranking, as Jina and Cohere shape it. One reply has the fields of both."""

from __future__ import annotations

import uuid
from dataclasses import replace
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from infer import Usage
from infer_server.bodies import Ignored, NonEmpty
from infer_server.errors import ApiError, Json
from infer_server.request import ApiRequest, CurrentRequest, json_response
from infer_server.routes.embeddings import PoolingBody

router = APIRouter()

MAX_DOCUMENTS = 10_000


class RerankBody(PoolingBody):
    """The body of `/v1/rerank` and `/v2/rerank`."""

    task = "reranker"
    unsupported = {  # noqa: RUF012
        "max_doc_length": (None,),
        "relevant_spans": (None,),
        "return_embeddings": (None, False),
    }

    query: str
    documents: Annotated[NonEmpty[str | Json], Field(max_length=MAX_DOCUMENTS)]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool | None = None
    rank_fields: Annotated[NonEmpty[str], Field(max_length=64)] = Field(["text"])
    """The fields of a document that is an object. Their values are joined, a line each."""
    max_tokens_per_doc: int | None = Field(None, ge=1)
    truncation: bool = False
    """Jina's name for `truncate`."""
    instruction: str | None = None
    """vLLM's name for `prompt`."""
    raw_scores: bool = False
    priority: Ignored = None
    max_chunks_per_doc: Ignored = None
    """No document is split, since one that is too long is refused or cut."""

    def text_of(self, index: int) -> str:
        document = self.documents[index]
        if isinstance(document, str):
            return document
        for name in self.rank_fields:
            if not isinstance(document.get(name), str):
                message = f"documents[{index}] has no string {name!r:.80}. Add one, or name others in rank_fields."
                raise ApiError(400, message, param=f"documents[{index}]")
        if "image" in document:
            raise ApiError(400, f"documents[{index}] has an image, and only text is ranked.", param="documents")
        return "\n".join(document[name] for name in self.rank_fields)


@router.post("/rerank")
@router.post("/v1/rerank")
async def rerank(request: CurrentRequest) -> Response:
    return await _rerank(request, returns_documents=True)


@router.post("/v2/rerank")
async def rerank_v2(request: CurrentRequest) -> Response:
    return await _rerank(request, returns_documents=False)


async def _rerank(request: ApiRequest, *, returns_documents: bool) -> Response:
    body = await request.read(RerankBody)
    indices = range(len(body.documents))
    wanted = body.pooling_request(
        [body.text_of(index) for index in indices],
        [f"documents[{index}]" for index in indices],
    )
    wanted = replace(
        wanted,
        query=body.query,
        truncate=wanted.truncate or body.truncation or body.max_tokens_per_doc is not None,
        max_document_tokens=body.max_tokens_per_doc,
        prompt=body.instruction or wanted.prompt,
    )
    runner = await request.lease(body.model)
    inputs = await runner.pooling_inputs(wanted, "documents")
    request.end_upload()
    logits = (await runner.run_pooling(inputs, request.cache_scope))[:, 0].astype(np.float64)
    scores = logits if body.raw_scores else np.exp(-np.logaddexp(0, -logits))
    best = np.argsort(-logits, kind="stable")[: body.top_n].tolist()
    results: list[Json] = [{"index": index, "relevance_score": float(scores[index])} for index in best]
    if returns_documents if body.return_documents is None else body.return_documents:
        for result in results:
            document = body.documents[result["index"]]
            result["document"] = {"text": document} if isinstance(document, str) else document
    tokens = sum(len(each.ids) for each in inputs)
    request.count_tokens(runner.name, Usage(tokens, 0))
    head = {"id": f"rerank-{uuid.uuid4().hex}", "object": "list", "model": runner.name}
    usage = {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}, "meta": {"tokens": {"input_tokens": tokens}}}
    return json_response(head | {"results": results} | usage)

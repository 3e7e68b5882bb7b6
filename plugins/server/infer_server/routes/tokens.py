"""`/tokenize` and `/score`: a text's tokens, and how likely they are."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from infer import Logprob, Usage
from infer.text.chat import checked_variables
from infer_server.bodies import Body, Items, Some, Text
from infer_server.exchange import Current, json_response
from infer_server.problems import Json, Problem
from infer_server.routes.chat import Message, Tool
from infer_server.routes.choices import finite
from infer_server.service import Runner

router = APIRouter()


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Some[Message] | None = None
    tools: Items[Tool] = Field([])
    chat_template_kwargs: Json = Field({})


class ScoreBody(Body):
    prompt: Text
    continuations: Annotated[Some[Text], Field(max_length=2048)]


@router.post("/tokenize")
async def tokenize(exchange: Current) -> Response:
    body = exchange.read(TokenizeBody)
    runner, given = await exchange.lease(body.model), body.model_fields_set - {"model"}
    if body.prompt is not None and given <= {"prompt", "add_special_tokens"}:
        (ids,) = await encode(runner, [body.prompt], add_special_tokens=body.add_special_tokens)
    elif body.messages and given <= {"messages", "tools", "chat_template_kwargs"}:
        variables: Json = checked_variables(body.chat_template_kwargs) | {
            "tools": [tool.plain() for tool in body.tools] or None
        }
        ids = await asyncio.to_thread(
            runner.tokenizer.encode_chat, [each.plain() for each in body.messages], **variables
        )
    else:
        raise Problem(400, "give either prompt and add_special_tokens, or messages, tools and chat_template_kwargs.")
    return json_response({"model": runner.name, "tokens": ids, "count": len(ids), "context": runner.context})


@router.post("/score")
async def score(exchange: Current) -> Response:
    body = exchange.read(ScoreBody)
    runner = await exchange.lease(body.model)
    (prompt,) = await encode(runner, [body.prompt], add_special_tokens=True)
    found = await runner.logprobs(prompt, body.continuations, 0)
    exchange.metrics.count_tokens(runner.name, Usage(len(prompt) + sum(map(len, found)), 0))
    return json_response({"model": runner.name, "prompt_tokens": len(prompt), "data": list(map(_scored, found))})


async def encode(runner: Runner, texts: Sequence[Text], *, add_special_tokens: bool) -> list[list[int]]:
    """Ids stay as they are."""

    def ids_of(text: Text) -> list[int]:
        return runner.tokenizer.encode(text, add_special_tokens) if isinstance(text, str) else text

    return await asyncio.to_thread(lambda: list(map(ids_of, texts)))


def _scored(found: Sequence[Logprob]) -> Json:
    logprobs = np.array([finite(each.logprob) for each in found], np.float32).tolist()
    return {"token_ids": [each.token for each in found], "logprobs": logprobs, "total": sum(logprobs, 0.0)}

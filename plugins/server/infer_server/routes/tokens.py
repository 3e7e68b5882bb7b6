"""`/tokenize` and `/score`: a text's tokens, and how likely they are."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from infer import Logprob, Usage
from infer.errors import PromptTooLong
from infer.text.chat import checked_variables
from infer_server.bodies import Body, Some, Text
from infer_server.exchange import Current, json_response
from infer_server.problems import Json, Problem
from infer_server.routes.chat import Message, Tools, functions_among
from infer_server.routes.choices import finite
from infer_server.service import MAX_PROMPT_TOKENS, Runner

router = APIRouter()

_MOST_TOKENISED = 1 << 18


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Some[Message] | None = None
    tools: Tools = Field([])
    chat_template_kwargs: Json = Field({})


class ScoreBody(Body):
    prompt: Text
    continuations: Annotated[Some[Text], Field(max_length=2048)]


@router.post("/tokenize")
async def tokenize(exchange: Current) -> Response:
    body = await exchange.read(TokenizeBody)
    runner = await exchange.lease(body.model)
    given = body.model_fields_set & (TokenizeBody.model_fields.keys() - Body.model_fields.keys())
    most = max(2 * runner.context, _MOST_TOKENISED)
    if body.prompt is not None and given <= {"prompt", "add_special_tokens"}:
        await asyncio.to_thread(runner.tokenizer.refuse_far_too_long, body.prompt, most)
        ids = await asyncio.to_thread(runner.tokenizer.encode, body.prompt, body.add_special_tokens)
    elif body.messages and given <= {"messages", "tools", "chat_template_kwargs"}:
        variables = checked_variables(body.chat_template_kwargs) | {"tools": functions_among(body.tools) or None}
        messages = [each.plain() for each in body.messages]
        ids = (await asyncio.to_thread(runner.tokenizer.chat_prompt, messages, variables, most)).ids
    else:
        raise Problem(400, "give either prompt and add_special_tokens, or messages, tools and chat_template_kwargs.")
    return json_response({"model": runner.name, "tokens": ids, "count": len(ids), "context": runner.context})


@router.post("/score")
async def score(exchange: Current) -> Response:
    body = await exchange.read(ScoreBody)
    runner = await exchange.lease(body.model)
    (prompt,) = await encode(runner, [body.prompt], "prompt", add_special_tokens=True)
    continuations = await encode(runner, body.continuations, "continuations", add_special_tokens=False)
    exchange.end_upload()
    longest = max(range(len(continuations)), key=lambda index: len(continuations[index]))
    if (length := len(prompt) + len(continuations[longest])) > runner.context:
        raise PromptTooLong.of(f"the prompt with continuations[{longest}]", length, runner.context)
    found = await runner.logprobs(prompt, continuations, 0, exchange.cache_scope)
    exchange.metrics.count_tokens(runner.name, Usage(len(prompt) + sum(map(len, found)), 0))
    return json_response({"model": runner.name, "prompt_tokens": len(prompt), "data": list(map(_scored, found))})


async def encode(runner: Runner, texts: Sequence[Text], field: str, *, add_special_tokens: bool) -> list[list[int]]:
    """Ids stay as they are. Each text must fit in the context, and `field` is what the request calls them."""

    def encoded() -> list[list[int]]:
        found = []
        total = 0
        for index, text in enumerate(texts):
            name = f"{field}[{index}]" if len(texts) > 1 else f"the {field}"
            if isinstance(text, str):
                runner.tokenizer.refuse_far_too_long(text, runner.context, name)
            ids = runner.tokenizer.encode(text, add_special_tokens) if isinstance(text, str) else text
            if len(ids) > runner.context:
                raise PromptTooLong.of(name, len(ids), runner.context)
            total += len(ids)
            if total > MAX_PROMPT_TOKENS:
                raise Problem(413, f"{field} has over {MAX_PROMPT_TOKENS:,} tokens in all. Split it up.", param=field)
            found.append(ids)
        return found

    return await asyncio.to_thread(encoded)


def _scored(found: Sequence[Logprob]) -> Json:
    logprobs = np.array([finite(each.logprob) for each in found], np.float32).tolist()
    return {"token_ids": [each.token for each in found], "logprobs": logprobs, "total": sum(logprobs, 0.0)}

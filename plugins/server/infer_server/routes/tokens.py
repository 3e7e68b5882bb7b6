"""`/tokenize` and `/score`: a text's tokens, and how likely they are."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from infer import Logprob, Usage
from infer.serving import PromptTooLong, checked_variables
from infer_server.bodies import Body, NonEmpty, Text
from infer_server.errors import ApiError, Json
from infer_server.protocols import MAX_PROMPT_TOKENS, Runner
from infer_server.request import CurrentRequest, json_response
from infer_server.routes.chat import Message, Tools, function_tools
from infer_server.routes.choices import finite_logprob

router = APIRouter()

_MIN_TOKENIZE_LIMIT = 1 << 18


class TokenizeBody(Body):
    """Asks for the tokens of either a text or a chat."""

    prompt: str | None = None
    add_special_tokens: bool = True
    messages: NonEmpty[Message] | None = None
    tools: Tools = Field([])
    chat_template_kwargs: Json = Field({})


class ScoreBody(Body):
    """Asks for the log-probabilities of several continuations of one prompt."""

    task = "text"

    prompt: Text
    continuations: Annotated[NonEmpty[Text], Field(max_length=2048)]


@router.post("/tokenize")
async def tokenize(request: CurrentRequest) -> Response:
    body = await request.read(TokenizeBody)
    runner = await request.lease(body.model)
    given = body.model_fields_set & (TokenizeBody.model_fields.keys() - Body.model_fields.keys())
    max_tokens = max(2 * runner.context, _MIN_TOKENIZE_LIMIT)
    if body.prompt is not None and given <= {"prompt", "add_special_tokens"}:
        await asyncio.to_thread(runner.tokenizer.refuse_far_too_long, body.prompt, max_tokens)
        ids = await asyncio.to_thread(runner.tokenizer.encode, body.prompt, body.add_special_tokens)
    elif body.messages and given <= {"messages", "tools", "chat_template_kwargs"}:
        variables = checked_variables(body.chat_template_kwargs) | {"tools": function_tools(body.tools) or None}
        messages = [each.for_model() for each in body.messages]
        ids = (await asyncio.to_thread(runner.tokenizer.chat_prompt, messages, variables, max_tokens)).ids
    else:
        raise ApiError(400, "give either prompt and add_special_tokens, or messages, tools and chat_template_kwargs.")
    return json_response({"model": runner.name, "tokens": ids, "count": len(ids), "context": runner.context})


@router.post("/score")
async def score(request: CurrentRequest) -> Response:
    body = await request.read(ScoreBody)
    runner = await request.lease(body.model)
    (prompt,) = await encode(runner, [body.prompt], "prompt", add_special_tokens=True)
    continuations = await encode(runner, body.continuations, "continuations", add_special_tokens=False)
    request.end_upload()
    longest = max(range(len(continuations)), key=lambda index: len(continuations[index]))
    length = len(prompt) + len(continuations[longest])
    if length > runner.context:
        raise PromptTooLong.of(f"the prompt with continuations[{longest}]", length, runner.context)
    found = await runner.logprobs(prompt, continuations, 0, request.cache_scope)
    request.count_tokens(runner.name, Usage(len(prompt) + sum(map(len, found)), 0))
    return json_response({"model": runner.name, "prompt_tokens": len(prompt), "data": list(map(_scored, found))})


async def encode(runner: Runner, texts: Sequence[Text], field: str, *, add_special_tokens: bool) -> list[list[int]]:
    """Tokenize texts on a thread, leaving ids as they are. Each must fit in the context. Errors call them `field`."""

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
                raise ApiError(413, f"{field} has over {MAX_PROMPT_TOKENS:,} tokens in all. Split it up.", param=field)
            found.append(ids)
        return found

    return await asyncio.to_thread(encoded)


def _scored(found: Sequence[Logprob]) -> Json:
    logprobs = np.array([finite_logprob(each.logprob) for each in found], np.float32).tolist()
    return {"token_ids": [each.token for each in found], "logprobs": logprobs, "total": sum(logprobs, 0.0)}

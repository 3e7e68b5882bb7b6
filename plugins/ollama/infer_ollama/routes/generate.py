"""`/api/generate`: one turn through the chat template, a raw prompt, or the text between a prompt and its suffix."""

from __future__ import annotations

import asyncio
import re

from fastapi import Response
from pydantic import Field

from infer import Tokenizer
from infer_ollama.routes.replies import ReplyBody, ReplyWriter, content_of, load_or_unload
from infer_ollama.routes.wire import NDJSON, Stopwatch, error_body
from infer_server.api import (
    ApiError,
    ApiRequest,
    CurrentRequest,
    Delta,
    GenerationGroup,
    Items,
    Json,
    Reply,
    Router,
    Runner,
    encode,
)

router = Router(error_format=error_body)

_BARE_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")
"""Editors send this template to have none."""
_SAMPLE_REPLY = "The last word"


class GenerateBody(ReplyBody):
    """The body of `/api/generate`."""

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: Items[int] = Field([])
    images: Items[str] = Field([])
    raw: bool = False

    def check(self) -> None:
        """Refuse what would be left out of the prompt."""
        if self.template and not _BARE_TEMPLATE.fullmatch(self.template):
            raise ApiError(400, "template is not supported in a request. Send the whole prompt, with raw set to true.")
        for mode in ("raw", "suffix"):
            for name in ("system", "context", "images"):
                if getattr(self, mode) and getattr(self, name):
                    raise ApiError(400, f"{name} needs the chat template, which {mode} skips. Leave out one of them.")

    def chat(self, *, with_images: bool) -> list[Json]:
        question = {"role": "user", "content": content_of(self.prompt, self.images if with_images else ())}
        return [{"role": "system", "content": self.system}, question] if self.system else [question]


class GenerateWriter(ReplyWriter):
    """Writes a reply as plain text, and ends it with the `context` from which a later request can go on."""

    prompt_ids: list[int] | None = None
    """The start of the context. A raw prompt has none."""

    def fields_of(self, delta: Delta) -> Json:
        return {"response": delta.text} | ({"thinking": delta.reasoning} if delta.reasoning else {})

    def last_fields(self, reply: Reply) -> Json:
        context = {} if self.prompt_ids is None else {"context": self.prompt_ids + reply.token_ids}
        return super().last_fields(reply) | context


@router.post("/api/generate")
async def generate(request: CurrentRequest) -> Response:
    stopwatch = Stopwatch()
    body = await request.read(GenerateBody)
    if not (body.prompt or body.suffix or body.images):
        return await load_or_unload(request, body, {"response": ""})
    body.check()
    runner = await request.lease(body.model)
    stopwatch.mark_loaded()
    writer = GenerateWriter(body, runner, stopwatch)
    if body.suffix:
        preparing = request.prepare(
            runner, [body.prompt], [body.generation_options(request, runner, suffix=body.suffix)]
        )
    elif body.raw or body.template or not runner.tokenizer.has_chat_template:
        preparing = _prepare_text(request, body, runner, writer)
    else:
        preparing = _prepare_turn(request, body, runner, writer)
    return await request.respond(runner, preparing, writer, stream=body.stream, stream_type=NDJSON)


async def _prepare_text(
    request: ApiRequest, body: GenerateBody, runner: Runner, writer: GenerateWriter
) -> GenerationGroup:
    """With no template, the system text is the prompt's first paragraph."""
    if body.images:
        raise ApiError(400, "images need a chat template, and this prompt goes through none. Leave them out.")
    text = f"{body.system}\n\n{body.prompt}" if body.system else body.prompt
    (ids,) = await encode(runner, [text], "prompt", add_special_tokens=not body.context)
    ids = body.context + ids
    writer.prompt_ids = None if body.raw else ids
    return await request.prepare(runner, [ids], [body.generation_options(request, runner)])


async def _prepare_turn(
    request: ApiRequest, body: GenerateBody, runner: Runner, writer: GenerateWriter
) -> GenerationGroup:
    """As in Ollama, the context keeps the text of a turn and not its images."""
    tokenizer = runner.tokenizer
    variables = body.template_variables()
    earlier = body.context and body.context + await asyncio.to_thread(_end_of_turn, tokenizer)
    options = body.generation_options(request, runner, template_variables=variables, earlier_tokens=earlier or None)
    group = await request.prepare(runner, [body.chat(with_images=True)], [options])
    turn = await asyncio.to_thread(tokenizer.encode_chat, body.chat(with_images=False), **variables)
    writer.prompt_ids = earlier + turn[len(tokenizer.frame[0]) :] if earlier else turn
    return group


def _end_of_turn(tokenizer: Tokenizer) -> list[int]:
    """What the template writes after a reply. A context ends with the reply's own last token."""
    sample = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _SAMPLE_REPLY}]
    _, found, end = tokenizer.render_chat(sample, add_generation_prompt=False).rpartition(_SAMPLE_REPLY)
    return tokenizer.encode(end) if found else []

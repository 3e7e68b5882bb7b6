"""What `/api/chat` and `/api/generate` share: most of a body, the lines of a reply, and requests with no prompt."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal

from fastapi import Response
from pydantic import Field, PlainValidator

from infer import Logprob
from infer_ollama.routes.options import NO_LIMIT, Options
from infer_ollama.routes.wire import Stopwatch, error_body, nanoseconds, timestamp
from infer_server.api import (
    ANY_OBJECT,
    ApiError,
    ApiRequest,
    Body,
    Delta,
    Effort,
    GenerationGroup,
    Ignored,
    Json,
    Reply,
    Runner,
    effort_variables,
    finite_logprob,
    image_part,
    json_line,
    json_response,
    text_part,
)


def _schema_of(format: object) -> Json | None:
    if format == "":
        return None
    if format == "json":
        return ANY_OBJECT
    if not isinstance(format, dict):
        raise ValueError('it should be "json", or a JSON schema')
    return format or ANY_OBJECT


class ReplyBody(Body):
    """The fields that a chat and a generation have in common."""

    task = "text"
    unsupported = {"_debug_render_only": (False,)}  # noqa: RUF012

    stream: bool = True
    options: Annotated[Options, PlainValidator(Options.parse)] = Options()
    format: Annotated[Json | None, PlainValidator(_schema_of)] = None
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    truncate: bool = False
    shift: Ignored = None  # A reply that fills the context ends there, and its `done_reason` says so.

    def template_variables(self) -> Json:
        if isinstance(self.think, bool):
            return {"enable_thinking": self.think}
        return effort_variables(self.think)

    def generation_options(self, request: ApiRequest, runner: Runner, **extra: object) -> Json:
        """The options for `Model.stream`, with any `extra` ones that are not None."""
        options = self.options.for_model(json_schema=self.format, **extra)
        if not self.logprobs:
            return options
        max_tokens = options.get("max_tokens", runner.defaults.options.get("max_tokens"))
        asked = None if max_tokens == NO_LIMIT else max_tokens
        most_logprobs = request.config.max_logprobs
        limit = self.options.max_tokens_for_logprobs(asked, self.top_logprobs, [0], runner.context, most_logprobs)
        return options | {"logprobs": self.top_logprobs} | ({"max_tokens": limit} if limit != asked else {})


def content_of(text: str, images: Iterable[str]) -> list[Json]:
    """The parts of a message. As in Ollama, its images come before its text."""
    return [*map(_image_part, images), text_part(text)]


def _image_part(image: str) -> Json:
    """Ollama takes bare base64. With a header in front, no text can be taken for a path."""
    return image_part(image if image.startswith("data:") else f"data:;base64,{image}")


async def load_or_unload(request: ApiRequest, body: ReplyBody, empty_reply: Json) -> Response:
    """Answer a request that has no prompt. It loads its model, of any kind, or with a `keep_alive` of 0 unloads it."""
    offer = await request.models.find(body.model)
    reason: Literal["load", "unload"] = "unload" if body.keep_alive == 0 else "load"
    if reason == "unload":
        await request.models.expire(offer.name)
    else:
        async with request.models.lease(offer.name, 1, keep_alive=body.keep_alive):
            pass
    return json_response(_line(body.model or offer.name, empty_reply, done=True) | {"done_reason": reason})


def _line(model: str, fields: Json, *, done: bool) -> Json:
    return {"model": model, "created_at": timestamp(time.time()), **fields, "done": done}


class ReplyWriter(ABC):
    """Writes a reply as one object, or as lines of JSON. A subclass gives the fields that hold the reply itself."""

    def __init__(self, body: ReplyBody, runner: Runner, stopwatch: Stopwatch) -> None:
        self._model = body.model or runner.name
        self._tokenizer = runner.tokenizer
        self._stopwatch = stopwatch

    @abstractmethod
    def fields_of(self, delta: Delta) -> Json:
        """The fields for a piece of the reply, or for all of it."""

    def last_fields(self, reply: Reply) -> Json:
        """The fields that only the last line has."""
        usage = reply.usage
        return {
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            **self._stopwatch.durations(),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": nanoseconds(reply.timings.prefill_s),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(reply.timings.decode_s),
        }

    def full_response(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        whole = Delta(reply.text, reply.reasoning, reply.tool_calls, reply.logprobs)
        return self._line_of(whole, done=True) | self.last_fields(reply)

    def start(self, group: GenerationGroup) -> Iterable[bytes]:
        return ()

    def keep_alive(self) -> Iterator[bytes]:
        """The protocol has no comments, and clients parse every line, so this is an empty piece of the reply."""
        yield json_line(self._line_of(Delta(), done=False))

    def add(self, index: int, delta: Delta) -> Iterator[bytes]:
        """A tool call is sent only once it is whole."""
        if delta.text or delta.reasoning or delta.tool_calls or delta.logprobs:
            yield json_line(self._line_of(delta, done=False))

    def finish(self, index: int, reply: Reply) -> Iterator[bytes]:
        yield json_line(self._line_of(Delta(), done=True) | self.last_fields(reply))

    def fail(self, error: ApiError) -> Iterator[bytes]:
        yield json_line(error_body(error))

    def _line_of(self, delta: Delta, *, done: bool) -> Json:
        line = _line(self._model, self.fields_of(delta), done=done)
        return line | {"logprobs": list(map(self._logprob, delta.logprobs))} if delta.logprobs else line

    def _logprob(self, found: Logprob) -> Json:
        entry = self._token(found.token, found.logprob)
        return entry | {"top_logprobs": [self._token(*top) for top in found.top]} if found.top else entry

    def _token(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": finite_logprob(logprob), "bytes": list(data)}

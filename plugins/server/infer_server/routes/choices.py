"""What OpenAI's chat completions and plain completions share: numbered choices, chunks, usage and tokens' names."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from infer.text.reply import Delta
from infer_server.bodies import Sampled, Shape, Stops, Unused
from infer_server.exchange import event, new_id
from infer_server.problems import Json, Problem
from infer_server.routes.conversation import ANY_OBJECT, text_part
from infer_server.service import Reply, Run, Runner

_FINGERPRINT = f"infer-{version('infer-framework')}"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Refusal(Shape):
    """In a chat that a hosted model has begun, it is what the assistant said."""

    type: Literal["refusal"]
    refusal: str

    def plain(self) -> Json:
        return text_part(self.refusal)


class PlainFormat(Shape):
    type: Literal["text", "json_object"]
    schema_: Json = Field(default=ANY_OBJECT, alias="schema", exclude=True)
    """llama.cpp takes one here."""

    def wanted(self) -> Json | None:
        return self.schema_ if self.type == "json_object" else None


class NamedSchema(Shape):
    schema_: Json = Field(ANY_OBJECT, alias="schema")
    name: Unused = None
    description: Unused = None
    strict: Unused = None  # It is always enforced.


class SchemaFormat(Shape):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def wanted(self) -> Json:
        return self.json_schema.schema_


class Hosting(Shape):
    """How OpenAI's own service is to cache, bill and store a chat."""

    prompt_cache_options: Unused = None
    prompt_cache_retention: Unused = None
    service_tier: Unused = None
    store: Unused = None


class StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: Unused = None
    include_obfuscation: Unused = None


class ChoicesBody(Sampled):
    n: int = Field(1, ge=1, le=128)
    stop: Stops | None = None
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    stream_options: StreamOptions = StreamOptions()

    def limit_under_logprobs(
        self, max_tokens: int | None, top: int, prompts: Sequence[int], context: int, most: int
    ) -> int | None:
        """The token limit under which the answer has at `most` so many log-probabilities, with `top` rivals each.

        `prompts` has the length of each prompt that is echoed, or 0. A limit that the client has set is never changed.
        """
        room = (most // (self.n * (1 + max(top, 0))) - sum(prompts)) // len(prompts)
        if min(context if max_tokens is None else max_tokens, context) <= room:
            return max_tokens
        if max_tokens is None and room > 0:
            return room
        raise Problem(
            400,
            f"the answer could have over {most:,} log-probabilities. Ask for fewer choices, tokens or logprobs, "
            "or raise --max-logprobs.",
            param="logprobs",
        )

    def options_of_choices(self, **more: object) -> list[Json]:
        """With one seed for all, the choices would be the same."""
        options = self.options(stop=self.stop, json_schema=self.response_format.wanted(), **more)
        return [options if self.seed is None else options | {"seed": self.seed + n} for n in range(self.n)]


class ChoicesWriter(ABC):
    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: ChoicesBody, runner: Runner, choices: int) -> None:
        self._n, self._with_usage, self._choices = body.n, body.stream_options.include_usage, choices
        self._head = {"id": new_id(self.prefix), "created": int(time.time()), "model": runner.name}
        self._head |= {"system_fingerprint": _FINGERPRINT, "service_tier": "default"}
        self._tokenizer, self._done = runner.tokenizer, dict[int, Reply]()

    @abstractmethod
    def choice(self, index: int, reply: Reply) -> Json:
        """A whole choice, but for its index and its reason to finish."""

    @abstractmethod
    def opening(self, index: int) -> Json | None:
        """What a streamed choice starts with."""

    @abstractmethod
    def piece(self, index: int, delta: Delta) -> Json: ...

    def closing(self, index: int, reply: Reply) -> Json:
        """What a streamed choice ends with."""
        return self.piece(index, Delta())

    def finish_reason(self, reply: Reply) -> str:
        return reply.finish_reason

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            {"index": index, **self.choice(index, reply), "finish_reason": self.finish_reason(reply)}
            for index, reply in enumerate(replies)
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage(replies)}

    def start(self, run: Run) -> Iterator[bytes]:
        for index in range(self._choices):
            if opening := self.opening(index):
                yield self._chunk(index, opening)

    def keep_alive(self) -> Iterator[bytes]:
        yield b": keep-alive\n\n"

    def add(self, index: int, delta: Delta) -> Iterator[bytes]:
        if delta.text or delta.reasoning or delta.partial_calls or delta.logprobs:
            yield self._chunk(index, self.piece(index, delta))

    def finish(self, index: int, reply: Reply) -> Iterator[bytes]:
        self._done[index] = reply
        yield self._chunk(index, self.closing(index, reply), self.finish_reason(reply))
        if len(self._done) == self._choices:
            if self._with_usage:
                usage = self._usage([self._done[each] for each in range(self._choices)])
                yield event({**self._head, "object": self.chunk_object, "choices": [], "usage": usage})
            yield b"data: [DONE]\n\n"

    def fail(self, problem: Problem) -> Iterator[bytes]:
        yield event(problem.for_openai())

    def name_of(self, token: int) -> str:
        """A token that is only part of a character is named by its bytes, so that no two look alike."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _chunk(self, index: int, piece: Json, reason: str | None = None) -> bytes:
        choice = {"index": index, **piece, "finish_reason": reason}
        usage = {"usage": None} if self._with_usage else {}
        return event({**self._head, "object": self.chunk_object, "choices": [choice], **usage})

    def _usage(self, replies: Sequence[Reply]) -> Json:
        """A prompt counts once, however many choices it has."""
        prompts = replies[:: self._n]
        read = sum(each.usage.prompt_tokens for each in prompts)
        seen = sum(each.image_tokens for each in prompts)
        written = sum(len(each.token_ids) for each in replies)
        thought = sum(each.reasoning_tokens for each in replies)
        cached = {"cached_tokens": sum(each.usage.cached_tokens for each in prompts), "cache_write_tokens": 0}
        predicted = {"accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {**cached, "text_tokens": read - seen, "image_tokens": seen, "audio_tokens": 0},
            "completion_tokens_details": {
                "reasoning_tokens": thought,
                "text_tokens": written - thought,
                "audio_tokens": 0,
                **predicted,
            },
        }


def finite(logprob: float) -> float:
    """JSON has no infinity. This is OpenAI's word for it."""
    return max(logprob, -9999.0)

"""What OpenAI's chat completions and plain completions share: numbered choices, chunks, usage and tokens' names."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from infer.serving import Delta
from infer_server.bodies import GenerationBody, Ignored, JsonObject, Stops
from infer_server.errors import ApiError, Json
from infer_server.protocols import GenerationGroup, Reply, Runner
from infer_server.request import new_id, sse_event
from infer_server.routes.conversation import ANY_OBJECT, text_part

_FINGERPRINT = f"infer-{version('infer-framework')}"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Refusal(JsonObject):
    """A hosted model's refusal earlier in a chat. It is treated as what the assistant said."""

    type: Literal["refusal"]
    refusal: str

    def for_model(self) -> Json:
        return text_part(self.refusal)


class PlainFormat(JsonObject):
    """A response format of free text, or of any JSON object."""

    type: Literal["text", "json_object"]
    schema_: Json = Field(default=ANY_OBJECT, alias="schema", exclude=True)
    """llama.cpp takes a schema here too."""

    def enforced_schema(self) -> Json | None:
        return self.schema_ if self.type == "json_object" else None


class NamedSchema(JsonObject):
    """A JSON schema that the reply must follow, with the labels that OpenAI gives it."""

    schema_: Json = Field(ANY_OBJECT, alias="schema")
    name: Ignored = None
    description: Ignored = None
    strict: Ignored = None  # It is always enforced.


class SchemaFormat(JsonObject):
    """A response format with a JSON schema."""

    type: Literal["json_schema"]
    json_schema: NamedSchema

    def enforced_schema(self) -> Json:
        return self.json_schema.schema_


class HostedServiceFields(JsonObject):
    """Fields that tell OpenAI's own service how to cache, bill and store a chat. They are ignored."""

    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    service_tier: Ignored = None
    store: Ignored = None


class StreamOptions(JsonObject):
    """Says whether a stream ends with a chunk of usage."""

    include_usage: bool = False
    continuous_usage_stats: Ignored = None
    include_obfuscation: Ignored = None


class ChoicesBody(GenerationBody):
    """The fields that chat completions and plain completions share."""

    n: int = Field(1, ge=1, le=128)
    stop: Stops | None = None
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    stream_options: StreamOptions = StreamOptions()

    @property
    def choice_count(self) -> int:
        return self.n

    def options_per_choice(self, runner: Runner, **extra: object) -> list[Json]:
        """The generation options of each choice. Each gets its own seed, or all would be the same."""
        options = self.options(stop=self.stop, json_schema=self.response_format.enforced_schema(), **extra)
        seed = options.get("seed", runner.defaults.options.get("seed"))
        return [options if seed is None else options | {"seed": seed + n} for n in range(self.n)]


class ChoicesWriter(ABC):
    """The `Writer` of an API whose response is a list of choices. A subclass gives the fields of each choice."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: ChoicesBody, runner: Runner, choices: int) -> None:
        self._n = body.n
        self._with_usage = body.stream_options.include_usage
        self._choice_count = choices
        self._common = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": runner.name}
        self._common |= {"system_fingerprint": _FINGERPRINT, "service_tier": "default"}
        self._tokenizer = runner.tokenizer
        self._finished: dict[int, Reply] = {}

    @abstractmethod
    def choice(self, index: int, reply: Reply) -> Json:
        """The fields of a finished choice, except its index and its finish reason."""

    @abstractmethod
    def first_chunk(self, index: int) -> Json | None:
        """The fields of the chunk that opens a streamed choice, if there is one."""

    @abstractmethod
    def delta_chunk(self, index: int, delta: Delta) -> Json:
        """The fields of the chunk that carries a delta."""

    def last_chunk(self, index: int, reply: Reply) -> Json:
        """The fields of the chunk that ends a streamed choice."""
        return self.delta_chunk(index, Delta())

    def finish_reason(self, reply: Reply) -> str:
        return reply.finish_reason

    def full_response(self, replies: Sequence[Reply]) -> Json:
        choices = [
            {"index": index, **self.choice(index, reply), "finish_reason": self.finish_reason(reply)}
            for index, reply in enumerate(replies)
        ]
        return {**self._common, "object": self.response_object, "choices": choices, "usage": self._usage(replies)}

    def start(self, group: GenerationGroup) -> Iterator[bytes]:
        for index in range(self._choice_count):
            fields = self.first_chunk(index)
            if fields:
                yield self._chunk(index, fields)

    def keep_alive(self) -> Iterator[bytes]:
        yield b": keep-alive\n\n"

    def add(self, index: int, delta: Delta) -> Iterator[bytes]:
        if delta.text or delta.reasoning or delta.partial_calls or delta.logprobs:
            yield self._chunk(index, self.delta_chunk(index, delta))

    def finish(self, index: int, reply: Reply) -> Iterator[bytes]:
        self._finished[index] = reply
        yield self._chunk(index, self.last_chunk(index, reply), self.finish_reason(reply))
        if len(self._finished) == self._choice_count:
            if self._with_usage:
                usage = self._usage([self._finished[each] for each in range(self._choice_count)])
                yield sse_event({**self._common, "object": self.chunk_object, "choices": [], "usage": usage})
            yield b"data: [DONE]\n\n"

    def fail(self, error: ApiError) -> Iterator[bytes]:
        yield sse_event(error.openai_body())

    def token_name(self, token: int) -> str:
        """A token that is only part of a character is named by its bytes, so that no two look alike."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _chunk(self, index: int, fields: Json, reason: str | None = None) -> bytes:
        choice = {"index": index, **fields, "finish_reason": reason}
        usage = {"usage": None} if self._with_usage else {}
        return sse_event({**self._common, "object": self.chunk_object, "choices": [choice], **usage})

    def _usage(self, replies: Sequence[Reply]) -> Json:
        """A prompt counts once, however many choices it has."""
        prompts = replies[:: self._n]
        prompt_tokens = sum(each.usage.prompt_tokens for each in prompts)
        image_tokens = sum(each.image_tokens for each in prompts)
        completion_tokens = sum(len(each.token_ids) for each in replies)
        reasoning_tokens = sum(each.reasoning_tokens for each in replies)
        cached = {"cached_tokens": sum(each.usage.cached_tokens for each in prompts), "cache_write_tokens": 0}
        predicted = {"accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {
                **cached,
                "text_tokens": prompt_tokens - image_tokens,
                "image_tokens": image_tokens,
                "audio_tokens": 0,
            },
            "completion_tokens_details": {
                "reasoning_tokens": reasoning_tokens,
                "text_tokens": completion_tokens - reasoning_tokens,
                "audio_tokens": 0,
                **predicted,
            },
        }


def finite_logprob(logprob: float) -> float:
    """JSON has no infinity, and OpenAI writes -9999 in its place."""
    return max(logprob, -9999.0)

"""What the bodies of requests have in common.

A field that would change the answer and cannot be honoured is refused by name. An unknown one is logged and ignored.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from infer.serving import explain
from infer_server import other_engines
from infer_server.errors import ApiError, Json
from infer_server.keep_alive import parse_keep_alive
from infer_server.protocols import ModelKind

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]
"""A list whose validation stops at the first bad item, so that a long one cannot make millions of errors."""
NonEmpty = Annotated[list[T], Field(min_length=1, fail_fast=True)]
Ignored = Any
"""A field that is accepted and dropped, because the answer is the same whatever it says."""


def _as_texts(value: object) -> object:
    is_one = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_one else value


def _as_stops(value: object) -> object:
    """Empty strings are dropped, since web forms send a field that was left blank."""
    stops = _as_texts(value)
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _with_direct(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise ValueError("it should include 'direct', since no code is run here")
    return callers


Text = str | Items[int]
Texts = Annotated[NonEmpty[Text], Field(max_length=2048), BeforeValidator(_as_texts)]
"""A text, its token ids, or a list of such."""
Stops = Annotated[Items[Annotated[str, Field(max_length=1024)]], Field(max_length=64), BeforeValidator(_as_stops)]
Callers = Annotated[Items[str], AfterValidator(_with_direct)]
"""The `allowed_callers` of a tool."""


def string_as_part(kind: str) -> BeforeValidator:
    """A validator for a list of parts, which takes a string as one text part of the given type."""
    return BeforeValidator(lambda value: [{"type": kind, "text": value}] if isinstance(value, str) else value)


class JsonObject(BaseModel):
    """The base of every object in a request. Types are strict, and null stands for the default."""

    model_config = ConfigDict(extra="allow", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    def ignored_parts(self) -> Iterator[str]:
        """Describe whatever has no effect here in this object and those inside it, for the log."""
        yield from (f"the unknown field {name!r:.80}" for name in self.model_extra or ())
        for value in vars(self).values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, JsonObject):
                    yield from item.ignored_parts()


class HostedTool(JsonObject):
    """A tool that is built into a hosted service. It is ignored, since a reply that never calls it is valid."""

    type: str

    def ignored_parts(self) -> Iterator[str]:
        yield f"the hosted tool {self.type!r:.80}"


class Cacheable(JsonObject):
    """An object that may carry a cache marker. Markers are ignored, since every prompt is cached."""

    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None


class Body(JsonObject):
    """The base of a request's body, with the fields that name its model and its user."""

    unsupported: ClassVar[Mapping[str, Collection[object]]] = {}
    """Fields that are refused, unless they have one of the values that change nothing."""
    fields_by_input: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """For each word that the model's errors have for an input, the fields that it may have come from."""
    task: ClassVar[ModelKind | None] = None
    """The kind of model that it is for, or None if any will do."""

    model: str | None = None
    keep_alive: Annotated[float | None, PlainValidator(parse_keep_alive)] = None
    """The seconds for which the model then stays loaded while it is idle."""
    # These say whose prompt it is, and so which cached prefixes it may share.
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None

    def users(self) -> list[object]:
        """The values of the fields that name a user."""
        return [self.user, self.safety_identifier]

    def field_at_fault(self, message: str) -> str | None:
        """Guess the field that an error of the model's is about: the first one that its words lead to."""
        for word in re.findall(r"\w+", message[:200]):
            for name in (*self.fields_by_input.get(word, ()), word):
                if name in self.model_fields_set and name != "model":
                    return name
        return None

    @classmethod
    def parse(cls, given: object) -> Self:
        """Check parsed JSON against this class. A failure is an `ApiError` that names the field."""
        if isinstance(given, dict):
            given = other_engines.translate_options(given, cls.model_fields)
            for name in sorted(given.keys() & cls.unsupported.keys() - cls.model_fields.keys()):
                if given.pop(name) not in cls.unsupported[name]:
                    raise ApiError(400, f"{name} is not supported. Leave it out.", "unsupported_parameter", name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            # Of a union's branches, the one that got furthest is the one that was meant.
            findings = [(list(_path(given, each)), each) for each in error.errors(include_url=False)[:64]]
            path, finding = max(findings, key=lambda each: len(each[0]))
            where = "".join(path).removeprefix(".")[:200]
            raise ApiError(400, _describe(where or "the body", finding), param=where or None) from None


class GenerationBody(Body):
    """The body of a request that generates text, with the options that have the same names in Python."""

    task = "text"
    unsupported = other_engines.UNSUPPORTED
    fields_by_input = {
        "prompt": ("messages", "input"),
        "messages": ("input",),
        "image": ("messages", "input"),
        "max_tokens": ("max_completion_tokens", "max_output_tokens"),
        "stop": ("stop_sequences",),
        "json_schema": ("response_format", "text", "output_config", "output_format"),
        "tool": ("tools", "functions"),
        "tools": ("functions",),
        "strict": ("tools",),
        "template_variables": ("chat_template_kwargs",),
    }

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, AfterValidator(lambda k: 0 if k == -1 else k)] | None = None  # -1 is vLLM's word for all.
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], BeforeValidator(other_engines.logit_bias_as_mapping)] | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    json_schema: Json | str | None = None
    regex: str | None = None
    processor_options: Json | None = None

    @property
    def choice_count(self) -> int:
        """How many replies each prompt gets."""
        return 1

    def max_tokens_for_logprobs(
        self, max_tokens: int | None, top: int, prompts: Sequence[int], context: int, max_logprobs: int
    ) -> int | None:
        """The token limit that keeps the response to `max_logprobs` entries, at 1 + `top` a token.

        `prompts` has the length of each prompt that is echoed, or 0. A limit that the client has set is never changed.
        """
        affordable = (max_logprobs // (self.choice_count * (1 + max(top, 0))) - sum(prompts)) // len(prompts)
        if min(context if max_tokens is None else max_tokens, context) <= affordable:
            return max_tokens
        if max_tokens is None and affordable > 0:
            return affordable
        raise ApiError(
            400,
            f"the answer could have over {max_logprobs:,} log-probabilities. Ask for fewer choices, tokens or "
            "logprobs, or raise --max-logprobs.",
            param="logprobs",
        )

    def options(self, **extra: object) -> Json:
        """The options for `Model.stream`: those that this body sets, and any `extra` ones that are not None."""
        names = GenerationBody.model_fields.keys() - {*Body.model_fields, "stream"}
        own = {name: getattr(self, name) for name in names}
        extra = {name: value for name, value in extra.items() if value is not None}
        twice = [name for name in extra if own.get(name) is not None]
        if twice:
            raise ApiError(400, f"{twice[0]} and the format of the response are both set. Give one.", param=twice[0])
        return {name: value for name, value in own.items() if value is not None} | extra


def _path(value: Any, finding: Mapping[str, Any]) -> Iterator[str]:
    """Where a finding is in what the client sent. Pydantic's own path also names the branches that it tried."""
    steps: Sequence[Any] = finding["loc"]
    for number, step in enumerate(steps, 1):
        if isinstance(value, list) and isinstance(step, int) and step < len(value):
            yield f"[{step}]"
            value = value[step]
        elif number == len(steps) and finding["type"] == "missing":
            yield f".{step}"
        elif isinstance(value, dict) and step in value and (step != value.get("type") or not _is_tag(steps, number)):
            yield f".{step}"
            value = value[step]


def _is_tag(steps: Sequence[Any], number: int) -> bool:
    """A part is `{"type": "text", "text": …}`, so its tag and its field have one name. The tag follows the index."""
    return number > 1 and isinstance(steps[number - 2], int)


def _describe(where: str, finding: Mapping[str, Any]) -> str:
    match finding["type"]:
        case "missing":
            return f"{where} is missing. Add it."
        case "extra_forbidden":
            return f"{where} is not supported. Leave it out."
        case "union_tag_invalid":
            tag, known = finding["ctx"]["tag"], finding["ctx"]["expected_tags"]
            return f"{where} has the type {tag!r:.80}, which is not supported. Choose from: {known}."
        case "union_tag_not_found":
            return f"{where} has no type. Add one."
        case "model_type" | "model_attributes_type":
            return f"{where} cannot be {finding['input']!r:.80}: it should be an object."
    return f"{where} cannot be {finding['input']!r:.80}: {explain(finding)}."

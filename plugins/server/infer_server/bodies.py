"""What the bodies of requests have in common.

A field that would change the answer and cannot be honoured is refused by name. An unknown one is passed over.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from infer.settings import explain
from infer_server import other_engines
from infer_server.problems import Json, Problem

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]
Some = Annotated[list[T], Field(min_length=1, fail_fast=True)]
Unused = Any
"""Accepted and dropped, because the answer is the same whatever it says."""


def _as_texts(value: object) -> object:
    is_one = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_one else value


def _as_stops(value: object) -> object:
    """Forms send a field that was left blank."""
    stops = _as_texts(value)
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _with_direct(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise ValueError("it should include 'direct', since no code is run here")
    return callers


Text = str | Items[int]
Texts = Annotated[Some[Text], Field(max_length=2048), BeforeValidator(_as_texts)]
"""A text, its token ids, or a list of such."""
Stops = Annotated[Items[Annotated[str, Field(max_length=1024)]], Field(max_length=64), BeforeValidator(_as_stops)]
Callers = Annotated[Items[str], AfterValidator(_with_direct)]
"""Of a tool."""


def or_text(kind: str) -> BeforeValidator:
    """For a list of parts, which may be given as a string."""
    return BeforeValidator(lambda value: [{"type": kind, "text": value}] if isinstance(value, str) else value)


class Shape(BaseModel):
    """An object in a request. Null stands for the default."""

    model_config = ConfigDict(extra="allow", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    def passed_over(self) -> Iterator[str]:
        """What this object and those in it have that has no effect here."""
        yield from (f"the unknown field {name!r:.80}" for name in self.model_extra or ())
        for value in vars(self).values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Shape):
                    yield from item.passed_over()


class HostedTool(Shape):
    """A tool that is built into a hosted service. A reply that never calls it is a valid one."""

    type: str

    def passed_over(self) -> Iterator[str]:
        yield f"the hosted tool {self.type!r:.80}"


class Cacheable(Shape):
    """Every prompt is cached, wherever it is marked."""

    cache_control: Unused = None
    prompt_cache_breakpoint: Unused = None


class Body(Shape):
    """A whole request."""

    unsupported: ClassVar[Mapping[str, Collection[object]]] = {}
    """Fields that are refused, unless they have one of the values that change nothing."""
    names_of_inputs: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """For each word that the model's errors have for an input, the fields that it may have come from."""

    model: str | None = None
    # Each says whose prompt it is.
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None

    def users(self) -> list[object]:
        """The values of the fields that name a user."""
        return [self.user, self.safety_identifier]

    def field_at_fault(self, message: str) -> str | None:
        """The field that an error of the model's is about: the first that its words lead to."""
        for word in re.findall(r"\w+", message[:200]):
            for name in (*self.names_of_inputs.get(word, ()), word):
                if name in self.model_fields_set and name != "model":
                    return name
        return None

    @classmethod
    def parse(cls, given: object) -> Self:
        if isinstance(given, dict):
            given = other_engines.in_our_terms(given, cls.model_fields)
            for name in sorted(given.keys() & cls.unsupported.keys() - cls.model_fields.keys()):
                if given.pop(name) not in cls.unsupported[name]:
                    raise Problem(400, f"{name} is not supported. Leave it out.", "unsupported_parameter", name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            # Of a union's branches, the one that got furthest is the one that was meant.
            findings = [(list(_path(given, each)), each) for each in error.errors(include_url=False)[:64]]
            path, finding = max(findings, key=lambda each: len(each[0]))
            where = "".join(path).removeprefix(".")[:200]
            raise Problem(400, _complaint(where or "the body", finding), param=where or None) from None


class Sampled(Body):
    """The options that have the same names here as in Python."""

    unsupported = other_engines.UNSUPPORTED
    names_of_inputs = {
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

    def options(self, **more: object) -> Json:
        own = {name: getattr(self, name) for name in Sampled.model_fields.keys() - {*Body.model_fields, "stream"}}
        more = {name: value for name, value in more.items() if value is not None}
        if twice := [name for name in more if own.get(name) is not None]:
            raise Problem(400, f"{twice[0]} and the format of the response are both set. Give one.", param=twice[0])
        return {name: value for name, value in own.items() if value is not None} | more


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


def _complaint(where: str, finding: Mapping[str, Any]) -> str:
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

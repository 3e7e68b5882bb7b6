"""What the bodies of requests have in common. A field that is not declared is refused, so none is ever ignored."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from infer.settings import explain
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


Text = str | Items[int]
Texts = Annotated[Some[Text], Field(max_length=2048), BeforeValidator(_as_texts)]
"""A text, its token ids, or a list of such."""
Stops = Annotated[Items[Annotated[str, Field(max_length=1024)]], Field(max_length=64), BeforeValidator(_as_stops)]
Detail = Literal["auto", "low", "high", "original"]
"""Of an image. It is a hint at the cost, and the model's own settings decide."""
Callers = Annotated[Items[Literal["direct"]], Field(min_length=1)]
"""Of a tool. Only the model itself can call one: no code is run here."""


def or_text(kind: str) -> BeforeValidator:
    """For a list of parts, which may be given as a string."""
    return BeforeValidator(lambda value: [{"type": kind, "text": value}] if isinstance(value, str) else value)


class Shape(BaseModel):
    """An object in a request. Null stands for the default."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Cacheable(Shape):
    """Every prompt is cached, wherever it is marked."""

    cache_control: Unused = None
    prompt_cache_breakpoint: Unused = None


class Body(Shape):
    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            given = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise Problem(400, f"the body is not valid JSON: {error}.") from None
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

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, AfterValidator(lambda k: 0 if k == -1 else k)] | None = None  # -1 is vLLM's word for all.
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    json_schema: Json | None = None
    regex: str | None = None

    def options(self, **more: object) -> Json:
        own = {name: getattr(self, name) for name in Sampled.model_fields.keys() - {"model", "stream"}}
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

"""The options of one generation."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, PydanticUserError
from pydantic.json_schema import GenerateJsonSchema

from infer.errors import UsageError
from infer.settings import Integer, UserModel

log = logging.getLogger("infer")

_FILTERS = ("top_k", "top_p", "min_p")
_PUBLISHED = {name: name for name in ("temperature", *_FILTERS, "repetition_penalty")} | {"stop_strings": "stop"}
"""The options that a publisher can set, by their keys."""
_USUAL_TOP_K = 50
"""What transformers takes when a publisher turns sampling on and names none."""
_Penalty = Annotated[float, Field(ge=-1e30, le=1e30)]


class _OnlyFields(GenerateJsonSchema):
    """A class ignores keys that it has no field for, so a model should not spend tokens on them."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        made = super().model_schema(schema)
        return {"additionalProperties": False} | made if "properties" in made else made

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Pydantic's own schema may allow any string."""
        return super().decimal_schema(schema) | {"format": "decimal"}


def _schema(value: object) -> object:
    """A schema of our own, in plain JSON values."""
    try:
        if isinstance(value, type) and issubclass(value, BaseModel):
            value = value.model_json_schema(schema_generator=_OnlyFields)
        value = json.loads(value) if isinstance(value, str) else value
        if isinstance(value, Mapping):
            return json.loads(json.dumps(dict(value), allow_nan=False, ensure_ascii=False).encode())
    except (PydanticUserError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"it is not valid JSON ({str(error).splitlines()[0]})") from None
    raise ValueError('it should be a JSON object, such as {"type": "object"}, or a pydantic model class')


def _json_object(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


class Options(UserModel):
    """How a reply is sampled, constrained and ended."""

    max_tokens: Integer | None = Field(None, ge=0, description="Most tokens to write. Default: until the end.")
    temperature: float = Field(0.0, ge=0, description="0 is greedy. Default: the model's own, or else greedy.")
    top_k: Integer = Field(0, ge=0, description="Sample among so many of the likeliest tokens. 0 is all.")
    top_p: float = Field(1.0, ge=0, le=1, description="Sample among the likeliest tokens that make up this share.")
    min_p: float = Field(0.0, ge=0, le=1, description="Drop tokens less likely than this share of the likeliest.")
    repetition_penalty: float = Field(
        1.0, ge=1e-30, le=1e30, description="Scales down tokens in the prompt or the reply. 1 is off."
    )
    presence_penalty: _Penalty = Field(0.0, description="Taken from the logit of each token in the reply.")
    frequency_penalty: _Penalty = Field(0.0, description="Taken from a token's logit for each time it is in the reply.")
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(allow_inf_nan=True, le=1e30)]] = Field(
        {}, description="Added to the logits of these token ids. Minus infinity forbids one."
    )
    seed: Integer | None = Field(None, description="Makes sampling repeatable.")
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)
    ] = Field((), description="Text that ends the reply, and is left out of it.")
    ignore_eos: bool = Field(False, description="Go on past the model's end tokens.")
    logprobs: Integer | None = Field(
        None, ge=0, le=64, description="Report each token's log-probability, and those of so many of the likeliest."
    )
    json_schema: Annotated[dict[str, Any], BeforeValidator(_schema)] | None = Field(
        None, description='The answer is JSON that fits this schema. {"type": "object"} allows any object.'
    )
    regex: str | None = Field(None, description="The whole answer matches this regular expression.")
    suffix: str | None = Field(
        None, description="The text after the reply. A model for code then fills in between a raw prompt and this."
    )
    processor_options: Annotated[dict[str, Any], BeforeValidator(_json_object)] | None = Field(
        None, description="Options for logits processors from plugins, as a JSON object with a key for each processor."
    )


def greedy(max_tokens: int) -> Options:
    return Options.check("option", {"max_tokens": max_tokens})


def published_defaults(generation: Mapping[str, object]) -> dict[str, object]:
    """The options among a publisher's generation settings. As in transformers, only `do_sample` turns sampling on."""
    defaults: dict[str, object] = {}
    for key, name in _PUBLISHED.items():
        value = generation.get(key)
        if value is not None:
            try:
                is_off = isinstance(value, int | float) and value == -1
                defaults[name] = getattr(Options.check("option", {name: 0 if is_off else value}), name)
            except UsageError as error:
                log.warning("one of the model's sampling defaults is passed over: %s", error)
    if not generation.get("do_sample"):
        defaults.pop("temperature", None)
        return defaults
    return {"temperature": 1.0, **({} if "top_k" in generation else {"top_k": _USUAL_TOP_K}), **defaults}


def layered(upper: Mapping[str, object], lower: Mapping[str, object]) -> dict[str, object]:
    """Some options over others. Whoever sets a filter wants sampling, so the temperature is then 1 unless it is set."""
    sampling = {"temperature": 1.0} if upper.keys() & _FILTERS else {}
    return {**sampling, **lower, **upper}


def resolve(given: Mapping[str, object], defaults: Mapping[str, object]) -> Options:
    """The user's options over the model's."""
    chosen = Options.check("option", given).model_dump(exclude_unset=True)
    if "regex" in chosen:  # The model's stop strings could cut the match short.
        defaults = {name: value for name, value in defaults.items() if name != "stop"}
    return Options.check("option", layered(chosen, defaults))

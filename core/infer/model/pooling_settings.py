"""What a model's files say about the input of an embedding model or a reranker, and how GGUF holds that."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from infer.checkpoints import Checkpoint, huggingface
from infer.checkpoints.files import read_json
from infer.config import keys_under
from infer.errors import InferError, UsageError, unknown
from infer.settings import explain
from infer.text.pairs import PairTemplate
from infer.tracing import TracedModel

_PREFIX = "sentence_transformers."
"""GGUF has no keys for these settings, so our own files have them under this."""
_PROMPTS = "prompts."
_RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
_NO_LIMIT = 2**31
"""transformers writes a huge number for a tokenizer that has no limit."""
_TEMPLATE_VARIABLES = ("add_generation_prompt", "enable_thinking")
_SIZE_OPTIONS = ("max_length", "padding", "truncation", "return_tensors")
"""What `processing_kwargs` may give a chat template besides its variables."""


class PoolingSettings(BaseModel):
    """How texts are prepared for a model, under the names that sentence-transformers has."""

    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)

    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    include_prompt: bool = True
    """Whether the tokens of a prompt are pooled with those of the text."""
    max_seq_length: int | None = Field(None, gt=0)
    truncation_side: Literal["left", "right"] = "right"
    do_lower_case: bool = False
    truncate_dim: int | None = Field(None, gt=0)
    """Only so many of an embedding's first values are kept."""
    takes_messages: bool = False
    """Whether a text to embed goes through the chat template as the user's message, and a prompt as the system's."""
    add_generation_prompt: bool = False
    enable_thinking: bool | None = None
    true_token_id: int | None = Field(None, ge=0)
    false_token_id: int | None = Field(None, ge=0)
    """A reranker that is a language model is scored by the logit of the first token, less that of this one."""

    @model_validator(mode="after")
    def _has_default_prompt(self) -> Self:
        if self.default_prompt_name not in (None, *self.prompts):
            raise ValueError(f"its default_prompt_name, {self.default_prompt_name!r:.80}, is none of its prompts")
        return self

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        try:
            return cls.model_validate(
                _from_gguf(checkpoint) if checkpoint.convention == "gguf" else _from_hf(checkpoint)
            )
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(map(str, problem["loc"]))
            setting = f"it sets {name} to {problem['input']!r:.200}, but " if name else ""
            raise checkpoint.unusable(setting + explain(problem)) from None

    def prompt(self, name: str | None, given: str | None) -> str:
        """The prompt that a caller names or gives, or else the model's default one. It may be empty."""
        if not (isinstance(name, str | None) and isinstance(given, str | None)) or None not in (name, given):
            raise UsageError("give either prompt_name or prompt, as a string.")
        if name is not None and name not in self.prompts:
            if not self.prompts:
                raise UsageError(f"prompt_name cannot be {name!r:.80}: the model has no prompts. Give one as prompt.")
            raise unknown("prompt_name", name, self.prompts)
        if given is not None:
            return given
        chosen = self.default_prompt_name if name is None else name
        return "" if chosen is None else self.prompts[chosen]

    @property
    def template_variables(self) -> dict[str, Any]:
        return self.model_dump(include=set(_TEMPLATE_VARIABLES), exclude_none=True)


def settings_source(model: TracedModel) -> Checkpoint:
    """The folder of an adapter that sentence-transformers saved, which has settings of its own. Otherwise the base."""
    adapter = model.adapter
    if adapter is None or not adapter.modules:
        return model.checkpoint
    return replace(model.checkpoint, path=adapter.path, convention="hf", metadata={"modules": adapter.modules})


def pair_template_of(model: TracedModel) -> PairTemplate | None:
    """The template of a reranker that has one: that of its files, or else its family's."""
    checkpoint = settings_source(model)
    usual = model.config.pair_template(model.checkpoint)
    if checkpoint.convention == "hf":
        may_have_one = usual or gives_scores(model) or names_verdicts(checkpoint)
        return (may_have_one and _from_chat_template(checkpoint)) or usual
    stated = checkpoint.metadata.get(_RERANK_TEMPLATE)
    instructed = checkpoint.metadata.get(f"{_PREFIX}instructed_template")
    if stated is None or (usual and usual.text == stated and instructed is None):
        return usual
    if not (isinstance(stated, str) and isinstance(instructed, str | None) and _has_both_texts(stated)):
        raise checkpoint.unusable(f"its {_RERANK_TEMPLATE} has no place for one {{query}} and one {{document}}")
    return PairTemplate(stated, instructed)


def gives_scores(model: TracedModel) -> bool:
    """Whether the forward ends in a reranker's score."""
    pooling = getattr(model.config, "pooling", None)
    return bool(getattr(pooling, "gives_scores", False))


def names_verdicts(checkpoint: Checkpoint) -> bool:
    """Whether the files of a language model name the tokens whose logits make it a reranker."""
    return bool(_module_of(checkpoint, "LogitScore")) or f"{_PREFIX}true_token_id" in checkpoint.metadata


def _module_of(checkpoint: Checkpoint, kind: str) -> Mapping[str, Any]:
    """The settings of a folder's module of some class. They are empty if it has none."""
    modules = checkpoint.metadata.get("modules", ()) if checkpoint.convention == "hf" else ()
    return next((module for module in modules if module["type"] == kind), {})


def pooling_keys(model: TracedModel) -> dict[str, Any]:
    """The GGUF keys for the settings and the template of a Hugging Face folder. A model that only writes has none."""
    template = pair_template_of(model)
    if not (model.graph.has_pooling or template or names_verdicts(model.checkpoint)):
        return {}
    own = PoolingSettings.read(model.checkpoint).model_dump(exclude_defaults=True)
    own |= {_PROMPTS + name: text for name, text in own.pop("prompts", {}).items()}
    if template and template.instructed:
        own["instructed_template"] = template.instructed
    keys = {_PREFIX + name: value for name, value in own.items()}
    return keys | ({_RERANK_TEMPLATE: template.text} if template else {})


def _from_gguf(checkpoint: Checkpoint) -> dict[str, Any]:
    values = keys_under(checkpoint, _PREFIX)
    prompts = {name.removeprefix(_PROMPTS): text for name, text in values.items() if name.startswith(_PROMPTS)}
    return values | {"prompts": prompts}


def _from_hf(checkpoint: Checkpoint) -> dict[str, Any]:
    folder = checkpoint.path
    tokenizer = _json(folder / "tokenizer_config.json")
    pipeline, transformer = (_json(folder / name) for name in huggingface.EMBEDDING_FILES)
    stated = {"truncation_side": tokenizer.get("truncation_side")}
    stated |= {name: pipeline.get(name) for name in ("prompts", "default_prompt_name", "truncate_dim")}
    stated |= {"max_seq_length": _limit_of(transformer, tokenizer), "do_lower_case": transformer.get("do_lower_case")}
    if "message" in _mapping(transformer.get("modality_config")) and _module_of(checkpoint, "Pooling"):
        stated |= _chat_settings(checkpoint, transformer)
    stated["include_prompt"] = _module_of(checkpoint, "Pooling").get("include_prompt")
    stated |= {name: _module_of(checkpoint, "LogitScore").get(name) for name in ("true_token_id", "false_token_id")}
    if isinstance(stated["prompts"], dict):
        stated["prompts"] = {name: text or "" for name, text in stated["prompts"].items()}
    # sentence-transformers gives every model these two prompts, which are empty unless its files fill them.
    if stated["default_prompt_name"] in ("query", "document") and isinstance(stated["prompts"], dict | None):
        stated["prompts"] = {stated["default_prompt_name"]: "", **(stated["prompts"] or {})}
    return {name: value for name, value in stated.items() if value is not None}


def _limit_of(transformer: Mapping[str, Any], tokenizer: Mapping[str, Any]) -> object:
    """The most tokens in an input, from the place that sentence-transformers heeds before the others."""
    stated = [_processing(transformer, part).get("max_length") for part in ("chat_template", "text", "common")]
    stated += [_mapping(transformer.get(key)).get("model_max_length") for key in ("processor_kwargs", "tokenizer_args")]
    for limit in (*stated, transformer.get("max_seq_length")):
        if limit is not None:
            return limit
    own = tokenizer.get("model_max_length")
    return int(own) if isinstance(own, int | float) and 0 < own < _NO_LIMIT else None


def _chat_settings(checkpoint: Checkpoint, transformer: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of an embedding model whose texts go through its chat template."""
    options = _processing(transformer, "chat_template")
    for name in sorted(options.keys() - {*_TEMPLATE_VARIABLES, *_SIZE_OPTIONS}):
        raise checkpoint.unusable(f"its processing_kwargs give the chat template {name!r:.80}, which is not supported")
    return {"takes_messages": True} | {name: options.get(name) for name in _TEMPLATE_VARIABLES}


def _processing(transformer: Mapping[str, Any], part: str) -> Mapping[str, Any]:
    """One part of the `processing_kwargs` in `sentence_bert_config.json`."""
    return _mapping(_mapping(transformer.get("processing_kwargs")).get(part))


def _from_chat_template(checkpoint: Checkpoint) -> PairTemplate | None:
    """A chat template that knows the roles `query` and `document` is rendered once, with a token for each text."""
    from infer.text.hf import Files
    from infer.text.sandbox import Template

    files = Files.of(checkpoint)
    source = files.templates().get("default")
    if not (isinstance(source, str) and "query" in source and "document" in source):
        return None
    template = Template(source, checkpoint.path)
    variables = _processing(_json(checkpoint.path / huggingface.EMBEDDING_FILES[1]), "chat_template")
    token = secrets.token_hex(12)

    def rendered(**slots: str) -> str | None:
        messages = [{"role": role, "content": token + slot} for role, slot in slots.items()]
        with suppress(InferError):  # An ordinary chat template may refuse these roles.
            text = template.render({**files.names, **variables, "messages": messages})
            if all(text.count(token + slot) == 1 for slot in slots.values()):
                for slot in slots.values():
                    text = text.replace(token + slot, f"{{{slot}}}")
                return text
        return None

    plain = rendered(query="query", document="document")
    return PairTemplate(plain, rendered(system="instruction", query="query", document="document")) if plain else None


def _has_both_texts(template: str) -> bool:
    return template.count("{query}") == template.count("{document}") == 1


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _json(file: Path) -> dict[str, Any]:
    return read_json(file) if os.path.lexists(file) else {}

"""How a model is loaded and run."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from infer.errors import InferError, UsageError, unknown
from infer.user_files import read_file

_MAX_TEMPLATE_BYTES = 1 << 21


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _bytes(value: object) -> object:
    if not isinstance(value, str):
        return _no_bool(value)
    size = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?(b?)\s*", value.lower())
    if not size:
        raise ValueError("it should be a size, such as 6GiB or 500MB")
    number, prefix, binary, unit = size.groups()
    base = 1000 if unit and not binary else 1024
    return int(Fraction(number) * base ** " kmgt".index(prefix or " "))


def _path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def is_template(text: str) -> bool:
    """Whether the setting `chat_template` is a template's own text, and not the path of its file."""
    return "{{" in text or "{%" in text


def _template(value: object) -> object:
    """The text of a chat template, which may be given by its file."""
    if not isinstance(value, str | os.PathLike) or (isinstance(value, str) and is_template(value)):
        return value
    try:
        text = read_file(value, limit=_MAX_TEMPLATE_BYTES, keep_line_ends=True)
    except InferError as error:
        raise ValueError(str(error).removesuffix(".")) from None
    if not is_template(text):
        raise ValueError("that file should hold a Jinja template")
    return text


def _items(value: object) -> object:
    """Split `"a,b"`, or each string of a list, at its commas."""
    texts = [value] if isinstance(value, str) else value
    if isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts):
        return [item.strip() for text in texts for item in text.split(",") if item.strip()]
    return value


def _pairs(value: object) -> object:
    """Turn `"a=1,b=2"`, or a mapping, into a list of pairs."""
    items = list(value.items()) if isinstance(value, Mapping) else _items(value)
    if isinstance(items, list):
        return [item.partition("=")[::2] if isinstance(item, str) else item for item in items]
    return items


class SplitEntry(NamedTuple):
    """One device of the setting `layer_split`, with its number of layers if that is given."""

    backend: str
    device: str | None
    layers: int | None


def read_split(text: str) -> list[SplitEntry]:
    """Parse the setting `layer_split`, or raise a `ValueError`."""
    entries = []
    for entry in text.split(","):
        parts = re.fullmatch(r"\s*([^\s:=]+)(?::([^\s=]+))?\s*(?:=\s*([1-9]\d{0,8})\s*)?", entry, re.ASCII)
        if not parts:
            raise ValueError("it should be BACKEND[:DEVICE][=LAYERS] for each device, such as vulkan=20,cpu")
        entries.append(SplitEntry(parts[1], parts[2], int(parts[3]) if parts[3] else None))
    if 1 < sum(entry.layers is None for entry in entries) < len(entries):
        raise ValueError("it should count the layers of every device but one, or of none")
    return entries


def _split(value: object) -> object:
    if isinstance(value, list | tuple) and all(isinstance(entry, str) for entry in value):
        value = ",".join(value)
    if isinstance(value, str):
        read_split(value)
    return value


Integer = Annotated[int, BeforeValidator(_no_bool)]
Bytes = Annotated[int, BeforeValidator(_bytes)]
Feature = Literal["subgroups", "int8-dot", "f16", "bf16", "matrix", "permute", "dependent-launch"]
Limit = Literal["binding", "bindings", "groups", "workgroup", "shared", "work"]


def explain(problem: Mapping[str, Any]) -> str:
    """Word one of pydantic's validation errors as a clause, such as "it should be a number"."""
    return re.sub("^Value error, ", "", re.sub(r"^(Input|\w+(?= should))", "it", problem["msg"]))


class UserModel(BaseModel):
    """Values that a user typed, with errors in the user's terms."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def check(cls, kind: str, values: Mapping[str, object]) -> Self:
        """Validate the values, or raise a `UsageError`. None stands for the default."""
        unknown_names = values.keys() - cls.model_fields.keys()
        if unknown_names:
            raise unknown(kind, min(unknown_names), cls.model_fields)
        try:
            return cls.model_validate({name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            raise UsageError(f"{problem['loc'][0]} cannot be {problem['input']!r:.200}: {explain(problem)}.") from None


class Settings(UserModel):
    """How a model is loaded and run. Each field is a keyword of `infer.load`, a flag, and a key of a preset."""

    device: Annotated[str, BeforeValidator(str)] | None = Field(
        None, description="One of the backend's devices, as `infer doctor` lists them. Default: the best."
    )
    threads: Integer | None = Field(
        None, ge=1, le=1024, description="Threads on the CPU. Default: the physical cores that may be used."
    )
    context: Integer | None = Field(
        None, ge=1, le=2**24, description="Most tokens in a sequence. Default: the model's own, or what fits."
    )
    kv_dtype: Literal["f32", "f16", "q8", "q4"] = Field(
        "f16", description="Type of the KV cache. q8 and q4 are smaller, and less accurate."
    )
    activations: Literal["int8", "f16", "f32"] = Field(
        "int8", description="The least precision of activations that meet weights."
    )
    kernel_path: Literal["fused", "dequantize"] = Field(
        "fused", description="Decode quantised weights inside each product, or first, into floats, at load."
    )
    matvec_rows: Integer = Field(
        8, ge=1, le=4096, description="On a GPU, steps of more tokens than this go to the tiled kernels."
    )
    tuned: bool = Field(True, description="Use the kernels that `infer tune` found fastest.")
    deterministic: bool = Field(
        False, description="Bit-identical logits however tokens are batched. The CPU always gives them."
    )
    prefill_chunk: Integer = Field(
        256, ge=1, description="Most tokens in one step. Unless you set it, a GPU takes 512 to 2,048, by its size."
    )
    sequences: Integer = Field(64, ge=1, description="Most requests that run at once. The rest wait.")
    prefix_cache: Bytes = Field(
        2**30, ge=0, le=2**63, description="Most memory to take for reusing earlier prompts. 0 turns that off."
    )
    prefix_disk: Bytes = Field(
        0, ge=0, le=2**63, description="Most disk to take for keeping long prompts between loads. 0 keeps none."
    )
    speculate: Annotated[str, BeforeValidator(_path)] = Field(
        "auto",
        min_length=1,
        description="Where guesses at the next tokens come from: mtp, ngram, a draft model, or off. "
        "Default: the model's multi-token head (mtp), if it has one.",
    )
    mmproj: Annotated[str, BeforeValidator(_path)] | None = Field(
        None, description="The GGUF file of a model's vision tower. Default: the one beside the model."
    )
    lora: Annotated[str, BeforeValidator(_path)] | None = Field(
        None, min_length=1, description="A LoRA adapter to apply: PEFT's folder, a GGUF file, or a hub id."
    )
    chat_template: Annotated[str, BeforeValidator(_template)] | None = Field(
        None, description="A Jinja chat template to use in place of the model's own: a file, or its text."
    )
    image_tokens: Integer = Field(4096, ge=1, le=2**20, description="Larger images are scaled down to so many tokens.")
    quantize: str | None = Field(
        None, description="A format or mix to convert the matrices to at load, such as Q4_K_M."
    )
    repack: bool = Field(True, description="Put weights in the device's own layout. If not, they are read in place.")
    expand_codebooks: Literal["auto", "on", "off"] = Field(
        "auto",
        description="On the CPU, give IQ2 and IQ3 weights more memory, so that they need no look-ups. "
        "auto does so for up to 8 threads, if memory allows.",
    )
    fuse: bool = Field(True, description="Merge neighbouring ops into fewer launches.")
    missing_feature: Literal["remap", "fail"] = Field(
        "remap", description="If the device cannot run the best kernel: take a slower one, or say what it lacks."
    )
    hide_features: Annotated[tuple[Feature, ...], BeforeValidator(_items)] = Field(
        (), description="Features that the device pretends not to have, such as subgroups,int8-dot."
    )
    limits: Annotated[tuple[tuple[Limit, Annotated[Bytes, Field(ge=1)]], ...], BeforeValidator(_pairs)] = Field(
        (), description="Smaller limits that the device pretends to have, such as binding=1MiB,groups=100."
    )
    memory_limit: Bytes | None = Field(
        None, ge=1, le=2**63, description="Most device memory to use: bytes, or text such as 6GiB."
    )
    offload: Literal["cpu", "stream", "off"] = Field(
        "cpu", description="Weights that a GPU has no room for run on the CPU, are uploaded as needed, or are an error."
    )
    layer_split: Annotated[str, BeforeValidator(_split)] | None = Field(
        None, description="Devices to share the layers, such as cuda:0,cuda:1, or with counts: vulkan=20,cpu."
    )
    cpu_experts: bool = Field(False, description="Run all experts on the CPU, and the rest on the GPU.")
    expert_cache: Integer | None = Field(
        None, ge=1, description="Keep so many experts of each layer on the GPU, and upload others when they are chosen."
    )

"""The content of a `tokenizer.json`, and the checks that the `tokenizers` library leaves out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

Definition = dict[str, Any]

MAX_TOKENS = 1 << 22
MAX_ADDED_TOKENS = 1 << 18
MAX_ADDED_TEXT = 1 << 22  # In characters.
MAX_STAGES = 64
MAX_GROWTH = 1 << 10
"""How many times as long the stages may make a text or a token."""

_SEQUENCES = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
"""Each kind of stage, and the key under which a `Sequence` lists them."""
_EXPANDING = ("ByteLevel", "Metaspace", "Precompiled", "TemplateProcessing")
_FLAGS = ("add_prefix_space", "byte_fallback", "fuse_unk", "ignore_merges", "invert", "use_regex")


def added_token(id: int, content: str, *, special: bool) -> Definition:
    """A definition's entry for a token that is matched as a unit, before the text is normalised and split."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": content, "special": special, **flags}


def needs_bos(architecture: str) -> bool:
    """Whether a model gets BOS whatever its files say. Gemma 4's first ones ask for none, and llama.cpp adds it too."""
    return architecture.partition("_")[0] == "gemma4"


def check_definition(definition: Definition) -> None:
    """Raises `ValueError`, or whatever a missing or mistyped key leads to."""
    model = definition["model"]
    added = definition["added_tokens"]
    vocab = model["vocab"]
    ids = [*(vocab.values() if isinstance(vocab, dict) else [len(vocab)]), *(token["id"] for token in added)]
    for id in ids:
        if type(id) is not int or not 0 <= id < MAX_TOKENS:
            raise ValueError(f"it has the token id {id!r}, and ids are integers below {MAX_TOKENS:,}")
    if len(added) > MAX_ADDED_TOKENS or sum(len(token["content"]) for token in added) > MAX_ADDED_TEXT:
        raise ValueError(
            f"its added tokens pass the limit of {MAX_ADDED_TOKENS:,}, or of {MAX_ADDED_TEXT:,} characters"
        )
    _check_types("model", model)
    for kind in _SEQUENCES:
        growth = 1
        for count, stage in enumerate(stages_of(definition, kind), 1):
            _check_types(kind, stage)
            growth *= _growth(stage)
            if count > MAX_STAGES or growth > MAX_GROWTH:
                raise ValueError(f"its {kind} has more than {MAX_STAGES} stages, or makes a text far longer")


def stages_of(definition: Definition, kind: str) -> Iterator[Definition]:
    """The stages of one kind, such as `normalizer`, with sequences spread out."""
    return _stages(kind, definition.get(kind))


def _stages(kind: str, stage: Any) -> Iterator[Definition]:
    if not isinstance(stage, dict | None):
        raise ValueError(f"its {kind} is {stage!r}, which is not an object")
    if stage and stage.get("type") == "Sequence":
        if not isinstance(stage[_SEQUENCES[kind]], list):
            raise ValueError(f"the {_SEQUENCES[kind]} of its {kind} are not a list")
        for each in stage[_SEQUENCES[kind]]:
            yield from _stages(kind, each)
    elif stage:
        yield stage


def _check_types(kind: str, part: Definition) -> None:
    """The library would take the default in place of these, and encode wrongly."""
    for key, wanted in {**dict.fromkeys(_FLAGS, bool), "type": str, "behavior": str}.items():
        if not isinstance(part.get(key), wanted | None):
            raise ValueError(f"its {kind} sets {key} to {part[key]!r}, which has the wrong type")


def _growth(stage: Definition) -> int:
    if stage.get("type") == "Replace":
        return -(-len(stage["content"]) // len(stage["pattern"].get("String") or ".")) or 1
    if stage.get("type") == "Prepend":
        return 1 + len(stage["prepend"])
    return 4 if stage.get("type") in _EXPANDING else 1

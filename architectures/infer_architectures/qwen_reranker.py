"""Qwen3's rerankers, which are asked whether a document answers a query, and are scored by the odds of `yes`."""

from __future__ import annotations

import re

from infer import layers as nn
from infer.checkpoints import Checkpoint, read_bytes
from infer.errors import InferError

_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
TEMPLATE = nn.PairTemplate(_PROMPT.replace("{instruction}", _INSTRUCTION), _PROMPT)
"""The prompt that they were trained with."""

_NAME = "qwen3[ _-]reranker"


def is_named_reranker(checkpoint: Checkpoint) -> bool:
    """The first release has the files of a chat model. Only its name tells, as it does for llama.cpp's converter."""
    metadata = checkpoint.metadata
    # In the hub's cache, the repository's folder is two above the model's.
    names = [*checkpoint.path.absolute().parts[-3:], metadata.get("_name_or_path"), metadata.get("general.name")]
    if re.search(_NAME, str(names), re.IGNORECASE):
        return True
    try:
        card = read_bytes(checkpoint.path / "README.md")
    except InferError:  # A model need have no card.
        return False
    return bool(re.search(f"^# {_NAME}".encode(), card, re.IGNORECASE | re.MULTILINE))

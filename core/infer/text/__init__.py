"""Between text and token ids: tokenizers, chat templates, streaming decode and stop strings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from infer.text.stops import StopMatcher
from infer.text.stream import StreamDecoder
from infer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from infer.checkpoints.base import Checkpoint
    from infer.text.dialects import Dialect

__all__ = ["StopMatcher", "StreamDecoder", "Tokenizer", "read_tokenizer"]


def read_tokenizer(checkpoint: Checkpoint, dialects: Sequence[Dialect] = ()) -> Tokenizer:
    """The checkpoint's tokenizer, from its GGUF metadata or from the files in its folder."""
    from infer.text import gguf, hf

    return gguf.read(checkpoint, dialects) if checkpoint.convention == "gguf" else hf.read(checkpoint, dialects)

"""Made-up tokenizers, as GGUF metadata, that take about as much time and memory to load as published ones."""

from __future__ import annotations

import random
import string
from typing import Any

import numpy as np

from infer.text.gguf import Kind

_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_level(size: int, split: str) -> dict[str, Any]:
    """A byte-level BPE tokenizer, as Qwen and Llama have. `split` names the pre-tokenizer."""
    # A byte is spelled as itself if it is printable, and the other 68 as the characters from 256 on.
    alphabet = [*map(chr, (*range(33, 127), *range(161, 173), *range(174, 256 + 68)))]
    merges = _merges(size - len(alphabet) - len(_CONTROLS), space="Ġ")
    tokens = dict.fromkeys([*alphabet, *merges], Kind.NORMAL)
    return _metadata(tokens, model="gpt2", pre=split, merges=list(merges.values()))


def sentencepiece(size: int) -> dict[str, Any]:
    """A SentencePiece tokenizer, as Gemma has."""
    tokens = {"<unk>": Kind.UNKNOWN} | {f"<0x{byte:02X}>": Kind.BYTE for byte in range(256)}
    tokens |= dict.fromkeys(f"▁{string.ascii_letters}{string.digits}{string.punctuation}", Kind.NORMAL)
    tokens |= dict.fromkeys(_merges(size - len(tokens) - len(_CONTROLS), space="▁"), Kind.NORMAL)
    scores = -np.arange(size, dtype=np.float32)
    return _metadata(tokens, model="llama", scores=scores, unknown_token_id=0, add_space_prefix=False)


def _merges(count: int, space: str) -> dict[str, str]:
    """New tokens, each with the two earlier ones that make it. Like real ones, they average about ten bytes."""
    rng = random.Random(0)
    merges: dict[str, str] = {}
    starts = [space, *string.ascii_lowercase]
    endings = list(string.ascii_lowercase)

    def draw(tokens: list[str]) -> str:
        """By Zipf's law: the earlier a token, the more often it is part of another."""
        return tokens[int((len(tokens) + 1) ** rng.random()) - 1]

    while len(merges) < count:
        left = draw(starts)
        right = draw(endings)
        token = left + right
        if token not in merges:
            merges[token] = f"{left} {right}"
            starts.append(token)
            if not token.startswith(space):
                endings.append(token)
    return merges


def _metadata(tokens: dict[str, Kind], **fields: Any) -> dict[str, Any]:
    tokens = tokens | dict.fromkeys(_CONTROLS, Kind.CONTROL)
    fields |= {
        "tokens": list(tokens),
        "token_type": np.array(list(tokens.values()), np.int32),
        "bos_token_id": len(tokens) - len(_CONTROLS),
        "eos_token_id": len(tokens) - 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | {"tokenizer.chat_template": _TEMPLATE}

"""What quantising cost: how far one model's predictions stray from another's on a text."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from infer.errors import InferError, UsageError
from infer.model.model import Model

_WINDOW = 512


@dataclass(frozen=True)
class Cost:
    """Means over a text's tokens. An embedding model has only a similarity, and any other all but that."""

    tokens: int
    kl: float | None = None
    """KL(source ‖ quantised), in nats."""
    same_top: float | None = None
    """The share of positions at which the likeliest token is the same."""
    source_perplexity: float | None = None
    perplexity: float | None = None
    similarity: float | None = None
    """The cosine between the two embeddings of a passage."""


def sample_text() -> str:
    """Prose, code and arithmetic in a few languages. It was written for this, so no model has learnt it by heart."""
    return files(__package__).joinpath("sample.txt").read_text("utf-8")


def measure(source: Callable[[], Model], quantized: Callable[[], Model], text: str, tokens: int, room: Path) -> Cost:
    """The models are loaded one after the other. The first one's results wait in a file in the folder `room`."""
    try:
        with tempfile.TemporaryFile(dir=room) as waiting:
            with source() as model:
                windows = _windows(model, text, tokens)
                for ids in windows:
                    np.save(waiting, _results(model, ids))
            waiting.seek(0)
            with quantized() as model:
                pairs = ((ids, np.load(waiting), _results(model, ids)) for ids in windows)
                if model.embeds:
                    cosines = [float(np.vdot(ours, theirs)) for _, theirs, ours in pairs]
                    return Cost(sum(map(len, windows)), similarity=float(np.mean(cosines)))
                rows = [row for pair in pairs for row in _compared(*pair)]
    except OSError as error:
        raise InferError(f"cannot keep logits in {room}: {error.strerror}. Make room, or lower --tokens.") from error
    if not np.isfinite(means := np.mean(rows, axis=0)).all():
        raise InferError("the logits are not finite, so the weights may be damaged. Download the model again.")
    kl, same_top, *surprises = means.tolist()
    return Cost(len(rows), max(kl, 0.0), same_top, *np.exp(surprises).tolist())


def _windows(model: Model, text: str, tokens: int) -> list[list[int]]:
    """Each starts afresh, with the special tokens that the model wants around a text."""
    tokenizer, ids = model.tokenizer, model.tokenizer.encode(text, parse_special=False)[:tokens]
    frame = tokenizer.encode("", add_special_tokens=True)
    before = [id for id in frame[:1] if id == tokenizer.bos_id]
    after = frame[len(before) :] if model.embeds else []
    size = min(_WINDOW, model.context) - len(frame)
    if len(ids) < 2 or size < 2:
        raise UsageError("two tokens are the least to measure on. Give a longer text, or raise --tokens or --context.")
    return [before + ids[first : first + size] + after for first in range(0, len(ids) - 1, size)]


def _results(model: Model, ids: Sequence[int]) -> NDArray[np.float32]:
    return model.embed([ids]) if model.embeds else model.logits(ids[:-1])


def _compared(
    ids: Sequence[int], source: NDArray[np.float32], quantized: NDArray[np.float32]
) -> Iterator[tuple[float, bool, float, float]]:
    """For each position: the KL, whether the top token is the same, and each side's surprise at the next token."""
    for token, p, q in zip(ids[1:], map(_log_softmax, source), map(_log_softmax, quantized), strict=True):
        yield np.sum(np.exp(p) * (p - q)), p.argmax() == q.argmax(), -p[token], -q[token]


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))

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
class Divergence:
    """How far a quantised model is from its source, as means over a text. Only an embedding model has `similarity`."""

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


def measure(
    source: Callable[[], Model], quantized: Callable[[], Model], text: str, tokens: int, folder: Path
) -> Divergence:
    """Load the models one after the other. The source's results wait in a temporary file in the folder."""
    try:
        with tempfile.TemporaryFile(dir=folder) as waiting:
            with source() as model:
                windows = _windows(model, text, tokens)
                for ids in windows:
                    np.save(waiting, _results(model, ids))
            waiting.seek(0)
            with quantized() as model:
                pairs = ((ids, np.load(waiting), _results(model, ids)) for ids in windows)
                if model.embeds:
                    cosines = [float(np.vdot(ours, theirs)) for _, theirs, ours in pairs]
                    return Divergence(sum(map(len, windows)), similarity=float(np.mean(cosines)))
                rows = [row for pair in pairs for row in _compared(*pair)]
    except OSError as error:
        raise InferError(f"cannot keep logits in {folder}: {error.strerror}. Make room, or lower --tokens.") from error
    means = np.mean(rows, axis=0)
    if not np.isfinite(means).all():
        raise InferError("the logits are not finite, so the weights may be damaged. Download the model again.")
    kl, same_top, *losses = means.tolist()
    return Divergence(len(rows), max(kl, 0.0), same_top, *np.exp(losses).tolist())


def _windows(model: Model, text: str, tokens: int) -> list[list[int]]:
    """Cut a text into windows, each with the special tokens that the model wants around a text."""
    tokenizer = model.tokenizer
    ids = tokenizer.encode(text, parse_special=False)[:tokens]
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
    """For each position: the KL, whether the top token is the same, and each side's cross-entropy."""
    for token, p, q in zip(ids[1:], map(_log_softmax, source), map(_log_softmax, quantized), strict=True):
        yield np.sum(np.exp(p) * (p - q)), p.argmax() == q.argmax(), -p[token], -q[token]


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))

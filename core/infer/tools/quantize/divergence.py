"""What quantising cost: how far one model's predictions stray from another's on a text."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from infer.errors import InferError, UsageError
from infer.model.model import Model
from infer.text import Tokenizer
from infer.text.long_texts import shortened

WINDOW = 512
"""The most tokens that a model reads together."""

Windows = Sequence[Sequence[int]]
Forward = Callable[[Sequence[int]], NDArray[np.float32]]
"""Gives the logits after each of some tokens, or else their embedding."""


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


class OnlyScores(InferError):
    """The model is a cross-encoder, which has neither logits nor embeddings to compare."""


def sample_text() -> str:
    """Prose, code and arithmetic in a few languages. It was written for this, so no model has learnt it by heart."""
    return files(__package__).joinpath("sample.txt").read_text("utf-8")


class Reference:
    """A source's results on some windows of text. They wait in a file, for other models' to be compared with."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._embeds = False
        self.windows: Windows = []

    def record(self, windows: Windows, forward: Forward, *, embeds: bool = False) -> None:
        self.windows = windows
        self._embeds = embeds
        for ids in windows:
            np.save(self._file, forward(ids if embeds else ids[:-1]))

    def compare(self, windows: Windows, forward: Forward) -> Divergence:
        """`windows` are the recorded ones. For logits they may be fewer, and cut short."""
        self._file.seek(0)
        if self._embeds:
            cosines = [float(np.vdot(np.load(self._file), forward(ids))) for ids in windows]
            return Divergence(sum(map(len, windows)), similarity=float(np.mean(cosines)))
        rows: list[tuple[float, bool, float, float]] = []
        for ids in windows:
            rows += _compared(ids, np.load(self._file)[: len(ids) - 1], forward(ids[:-1]))
        means = np.mean(rows, axis=0)
        if not np.isfinite(means).all():
            raise InferError("the logits are not finite, so the weights may be damaged. Download the model again.")
        kl, same_top, *losses = means.tolist()
        return Divergence(len(rows), max(kl, 0.0), same_top, *np.exp(losses).tolist())


@contextmanager
def kept_reference(folder: Path) -> Iterator[Reference]:
    """An empty reference, in a temporary file in the folder."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            yield Reference(file)
    except OSError as error:
        raise InferError(f"cannot keep logits in {folder}: {error.strerror}. Make room, or lower --tokens.") from error


def measure(
    source: Callable[[], Model], quantized: Callable[[], Model], text: str, tokens: int, folder: Path
) -> Divergence:
    """Load the models one after the other. The source's results wait in a temporary file in the folder."""
    with kept_reference(folder) as reference:
        with source() as model:
            if not (model.generates or model.embeds):
                raise OnlyScores("the model gives only scores")
            windows = windows_of(model.tokenizer, text, tokens, min(WINDOW, model.context), embeds=model.embeds)
            reference.record(windows, partial(_results, model), embeds=model.embeds)
        with quantized() as model:
            return reference.compare(windows, partial(_results, model))


def windows_of(tokenizer: Tokenizer, text: str, tokens: int | None, window: int, *, embeds: bool) -> list[list[int]]:
    """Cut at most so many tokens of a text into windows, each with the special tokens that a model wants around it."""
    text = shortened(tokenizer, text, tokens) if tokens else text
    ids = tokenizer.encode(text, parse_special=False)[:tokens]
    frame = tokenizer.encode("", add_special_tokens=True)
    before = [id for id in frame[:1] if id == tokenizer.bos_id]
    after = frame[len(before) :] if embeds else []
    size = window - len(frame)
    if len(ids) < 2 or size < 2:
        raise UsageError("two tokens are the least to measure on. Give a longer text, or raise --tokens or --context.")
    return [before + ids[first : first + size] + after for first in range(0, len(ids) - 1, size)]


def _results(model: Model, ids: Sequence[int]) -> NDArray[np.float32]:
    return model.embed([ids]) if model.embeds else model.logits(ids)


def _compared(
    ids: Sequence[int], source: NDArray[np.float32], quantized: NDArray[np.float32]
) -> Iterator[tuple[float, bool, float, float]]:
    """For each position: the KL, whether the top token is the same, and each side's cross-entropy."""
    for token, p, q in zip(ids[1:], map(_log_softmax, source), map(_log_softmax, quantized), strict=True):
        yield np.sum(np.exp(p) * (p - q)), p.argmax() == q.argmax(), -p[token], -q[token]


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))

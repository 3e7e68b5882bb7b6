"""How a plugin changes the logits from which a reply's tokens are chosen."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.errors import InferError

__all__ = ["LogitsEdit", "LogitsProcessor", "ReplyInfo"]

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class ReplyInfo:
    """What a processor is told of a reply that is about to start."""

    options: Any
    """What the request's `processor_options` has under the processor's name, or None."""
    generation: Mapping[str, Any]
    """The publisher's settings, under the keys of `generation_config.json`."""
    prompt: Sequence[int]
    end_ids: Set[int]
    vocab_size: int
    has_grammar: bool
    """Whether a schema or a pattern also forbids tokens. It is applied after every processor."""


@dataclass(frozen=True)
class LogitsEdit:
    """What a processor does to one reply."""

    bias: Mapping[int, float] = field(default_factory=dict)
    """Added to these tokens at every step. A GPU does that by itself."""
    apply: Callable[[Logits, Sequence[int]], None] | None = None
    """Changes the next token's logits in place, given all the tokens so far. A GPU must then send back each row."""
    until: float = float("inf")
    """The length of the sequence from which `apply` is no longer needed."""


@dataclass(frozen=True)
class LogitsProcessor:
    """A change to the logits, made before the bias, the penalties, the temperature and the filters."""

    name: str
    start: Callable[[ReplyInfo], LogitsEdit | None]
    """Called once for each reply. It returns None if it has nothing to do, and raises `UsageError` for bad options."""
    order: int = 0
    """Processors run by this number, and then by name."""
    settings: tuple[str, ...] = ()
    """The keys of `generation_config.json` that it applies, so that loading does not warn of them."""


class LogitsEdits:
    """All the edits of one reply, in order."""

    def __init__(self) -> None:
        self._edits: list[tuple[str, LogitsEdit]] = []
        self.until = 0.0
        """The length of the sequence from which no edit needs the logits."""

    def start(self, processor: LogitsProcessor, reply: ReplyInfo) -> None:
        with _blamed_on(processor.name):
            edit = processor.start(reply)
            if isinstance(edit, LogitsEdit):
                self._edits.append((processor.name, edit))
                self.until = max(self.until, edit.until if edit.apply else 0)
            elif edit is not None:
                raise TypeError("start should return a LogitsEdit or None")

    def total_bias(self, logit_bias: Mapping[int, float]) -> dict[int, float]:
        total = dict(logit_bias)
        for _, edit in self._edits:
            total |= {token: total.get(token, 0.0) + bias for token, bias in edit.bias.items()}
        return total

    def applied(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        """The logits for the token after `tokens`. Those that are given stay as they are."""
        result = logits.copy()
        for name, edit in self._edits:
            with _blamed_on(name):
                if edit.apply and len(tokens) < edit.until and edit.apply(result, tokens) is not None:
                    raise TypeError("apply should change the logits in place, and return nothing")
        return result


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except InferError:
        raise
    except Exception as error:
        raise InferError(f"the logits processor {name} failed: {error!r}. Mend or uninstall its plugin.") from error

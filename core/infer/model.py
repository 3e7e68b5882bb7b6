"""A loaded model, as users call it."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from infer.engine.engine import Engine
from infer.engine.generation import Completion, Generation
from infer.engine.options import resolve
from infer.engine.stream import Stream
from infer.errors import InferError, NoTokenizer, UsageError
from infer.settings import Settings
from infer.text import Tokenizer

Messages = Sequence[Mapping[str, Any]]


class Model:
    """Made by `infer.load`. It is a context manager, and is safe to call from several threads."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | NoTokenizer,
        arch: str,
        settings: Settings,
        defaults: Mapping[str, object],
    ) -> None:
        self._engine, self._tokenizer, self._defaults = engine, tokenizer, defaults
        self.arch, self.settings = arch, settings
        self.backend, self.device = engine.program.device.info.backend, engine.program.device.info.name
        self.context, self.vocab_size = engine.context, engine.program.vocab

    @property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self._tokenizer, NoTokenizer):
            raise NoTokenizer(str(self._tokenizer))
        return self._tokenizer

    @property
    def healthy(self) -> bool:
        """False once the model is closed or its device is lost. Every call then fails, until it is loaded again."""
        return not (self._engine.program.closed or self._engine.lost)

    def generate(self, prompt: str | Sequence[int], **options: Any) -> Completion:
        """Continue token ids, or raw text, which gets BOS if the model wants one and no template."""
        return self._start(self._prompt(prompt), options).finish()

    def chat(self, messages: Messages, **options: Any) -> Completion:
        """Answer OpenAI-style messages, through the model's chat template."""
        return self._start(self.tokenizer.encode_chat(messages), options).finish()

    def stream(self, prompt_or_messages: str | Sequence[int] | Messages, **options: Any) -> Stream:
        """As `generate` or `chat`, in pieces of text."""
        given: Any = prompt_or_messages
        is_chat = isinstance(given, Sequence) and isinstance(next(iter(given), None), Mapping)
        return self._start(self.tokenizer.encode_chat(given) if is_chat else self._prompt(given), options)

    def logits(self, token_ids: Sequence[int], images: Sequence[Any] | None = None) -> NDArray[np.float32]:
        """float32 [len(token_ids), vocab]: at each position, the scores of the next token."""
        if images is not None and (not isinstance(images, Sized) or len(images)):
            raise InferError(f"a {self.arch} model takes no images here. Leave them out.")
        return self._engine.logits(self._checked(token_ids))

    def close(self) -> None:
        """Free the device. A step that is running on another thread ends first."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<infer.Model {self.arch} on {self.backend}: {self.device}>"

    def _prompt(self, prompt: str | Sequence[int]) -> Sequence[int]:
        return self.tokenizer.encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt

    def _start(self, prompt: Sequence[int], given: Mapping[str, object]) -> Stream:
        options, ids = resolve(given, self._defaults), self._checked(prompt)
        if not ids:
            raise UsageError("the prompt is empty, and the model has no token to start from. Give some text.")
        self._refuse_unknown_ids("logit_bias", options.logit_bias)
        return Stream(self._engine, Generation(ids, options, self.tokenizer, self.context))

    def _checked(self, token_ids: Sequence[int]) -> list[int]:
        self._engine.check_health()
        try:
            if isinstance(token_ids, str | bytes | Mapping | Set):
                raise TypeError
            ids = [operator.index(token) for token in token_ids]
        except TypeError:
            raise UsageError(f"{token_ids!r:.80} is not a flat list of token ids. Messages go to `chat`.") from None
        self._refuse_unknown_ids("the prompt", ids)
        if len(ids) > self.context:
            raise InferError(
                f"the prompt has {len(ids)} tokens, and the context holds {self.context}. "
                "Shorten it, or load the model with a larger context."
            )
        return ids

    def _refuse_unknown_ids(self, where: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise UsageError(f"{where} has the token id {token}. This model's are 0 to {self.vocab_size - 1}.")

"""A loaded model, as users call it."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from infer.engine.embedding import embed
from infer.engine.engine import Engine
from infer.engine.generation import Completion, Generation
from infer.engine.media import Media
from infer.engine.options import resolve
from infer.engine.stream import Stream
from infer.errors import InferError, NoTokenizer, UsageError
from infer.settings import Settings
from infer.text import Tokenizer
from infer.text.chat import take_images
from infer.vision.pictures import expand
from infer.vision.sight import Sight

Messages = Sequence[Mapping[str, Any]]
Images = Sequence[Any] | None
"""Paths, data URLs or PIL images."""


class Model:
    """Made by `infer.load`. It is a context manager, and is safe to call from several threads."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | NoTokenizer,
        arch: str,
        vocab_size: int,
        settings: Settings,
        defaults: Mapping[str, object],
        sight: Sight | None,
    ) -> None:
        self._engine, self._tokenizer, self._defaults, self._sight = engine, tokenizer, defaults, sight
        self._embeds = engine.program.lowered.graph.pools
        self.arch, self.settings = arch, settings
        self.backend, self.device = engine.program.device.info.backend, engine.program.device.info.name
        self.context, self.vocab_size = engine.context, vocab_size

    @property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self._tokenizer, NoTokenizer):
            raise NoTokenizer(str(self._tokenizer))
        return self._tokenizer

    @property
    def healthy(self) -> bool:
        """False once the model is closed or its device is lost. Every call then fails, until it is loaded again."""
        return not (self._engine.program.closed or self._engine.lost)

    def generate(self, prompt: str | Sequence[int], *, images: Images = None, **options: Any) -> Completion:
        """Continue token ids, or raw text, which gets BOS if the model wants one and no template.

        Each image goes where the prompt has a placeholder token. Text that has none gets them at its start.
        """
        return self._start(self._prompt(prompt, images), images, options).finish()

    def chat(self, messages: Messages, **options: Any) -> Completion:
        """Answer OpenAI-style messages, through the model's chat template."""
        return self._start(*self._chat_prompt(messages), options).finish()

    def stream(
        self, prompt_or_messages: str | Sequence[int] | Messages, *, images: Images = None, **options: Any
    ) -> Stream:
        """As `generate` or `chat`, in pieces of text."""
        given: Any = prompt_or_messages
        is_chat = isinstance(given, Sequence) and isinstance(next(iter(given), None), Mapping)
        if not is_chat:
            return self._start(self._prompt(given, images), images, options)
        if _any(images):
            raise UsageError('in a chat, images go in a message, as parts such as {"type": "image", "image": "a.png"}.')
        return self._start(*self._chat_prompt(given), options)

    def _count_tokens(self, messages: Messages) -> int:
        """The length of the prompt that `chat` would make, images included."""
        ids, images = self._chat_prompt(messages)
        return len(ids) + sum(len(picture.tokens) - 1 for picture in (self._seeing().prepare(images) if images else ()))

    def logits(self, token_ids: Sequence[int], images: Images = None) -> NDArray[np.float32]:
        """float32 [len(token_ids), vocab]: at each position, the scores of the next token."""
        self._refuse_embedder()
        return self._engine.logits(*self._with_images(token_ids, images, expands=False))

    def embed(self, texts_or_id_lists: Sequence[str | Sequence[int]]) -> NDArray[np.float32]:
        """float32 [texts, dimensions], each of unit length. A text gets the special tokens that the model wants."""
        if not self._embeds:
            raise InferError(
                f"this {self.arch} model writes text, and its files name no pooling. Use an embedding model."
            )
        if isinstance(texts_or_id_lists, str | bytes | Mapping) or not isinstance(texts_or_id_lists, Iterable):
            raise UsageError("embed takes a list of texts or of lists of ids, even for one.")
        texts = [self._checked(self._prompt(text), f"text {n}") for n, text in enumerate(texts_or_id_lists, 1)]
        if [] in texts:
            raise UsageError(f"text {texts.index([]) + 1} has no tokens. Leave it out.")
        self._engine.check_health()
        return embed(self._engine, texts)

    def close(self) -> None:
        """Free the device. A step that is running on another thread ends first."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<infer.Model {self.arch} on {self.backend}: {self.device}>"

    def _prompt(self, prompt: str | Sequence[int], images: Images = None) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        if _any(images) and isinstance(images, Sized) and self._seeing().vision.placeholder not in prompt:
            prompt = self._seeing().vision.markup * len(images) + prompt
        return self.tokenizer.encode(prompt, add_special_tokens=True)

    def _chat_prompt(self, messages: Messages) -> tuple[list[int], list[Any]]:
        self._refuse_embedder()
        messages, images = take_images(messages, lambda: self._seeing().vision.markup)
        return self.tokenizer.encode_chat(messages), images

    def _seeing(self) -> Sight:
        if self._sight is None:
            raise InferError(f"a {self.arch} model takes no images here. Leave them out.")
        return self._sight

    def _with_images(self, prompt: Sequence[int], images: Images, *, expands: bool) -> tuple[list[int], Media | None]:
        ids = self._checked(prompt)
        if images is None or not _any(images):
            return ids, None
        sight = self._seeing()
        pictures, placeholder = sight.prepare(images), self.tokenizer.encode(sight.vision.placeholder)
        if len(placeholder) != 1:
            raise InferError(
                f"the model's tokenizer lacks {sight.vision.placeholder}, which images need. Leave them out."
            )
        ids = self._checked(expand(ids, placeholder[0], pictures)) if expands else ids
        return ids, sight.media(ids, placeholder[0], pictures)

    def _refuse_embedder(self) -> None:
        if self._embeds:
            raise InferError(f"this {self.arch} model gives embeddings, not text. Use `infer embed`, or model.embed.")

    def _start(self, prompt: Sequence[int], images: Images, given: Mapping[str, object]) -> Stream:
        self._refuse_embedder()
        options = resolve(given, self._defaults)
        ids, media = self._with_images(prompt, images, expands=True)
        if not ids:
            raise UsageError("the prompt is empty, and the model has no token to start from. Give some text.")
        self._refuse_unknown_ids("logit_bias", options.logit_bias)
        return Stream(self._engine, Generation(ids, options, self.tokenizer, self.context, media))

    def _checked(self, token_ids: Sequence[int], name: str = "the prompt") -> list[int]:
        self._engine.check_health()
        try:
            if isinstance(token_ids, str | bytes | Mapping | Set):
                raise TypeError
            ids = [operator.index(token) for token in token_ids]
        except TypeError:
            raise UsageError(f"{token_ids!r:.80} is not a flat list of token ids. Messages go to `chat`.") from None
        self._refuse_unknown_ids(name, ids)
        if len(ids) > self.context:
            raise InferError(
                f"{name} has {len(ids)} tokens, and the context holds {self.context}. "
                "Shorten it, or load the model with a larger context."
            )
        return ids

    def _refuse_unknown_ids(self, where: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise UsageError(f"{where} has the token id {token}. This model's are 0 to {self.vocab_size - 1}.")


def _any(images: Images) -> bool:
    return images is not None and (not isinstance(images, Sized) or len(images) > 0)

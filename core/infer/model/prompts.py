"""From what users give as a prompt to token ids that the model can take, with their images."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from infer.architecture import TiledImage
from infer.engine.media import Media
from infer.errors import InferError, NoTokenizer, PromptTooLong, UsageError
from infer.model.vision.placeholders import expand, marked_up
from infer.text import Tokenizer
from infer.text.chat import checked_variables
from infer.text.infill_reader import Infill
from infer.text.messages import take_images
from infer.text.reply import Chat
from infer.text.tools import Tools

if TYPE_CHECKING:
    from infer.model.vision.encoder import VisionEncoder

Messages = Sequence[Mapping[str, Any]]
Images = Sequence[Any] | None
"""Paths, data URLs or PIL images."""


@dataclass(frozen=True)
class Prompt:
    """A prompt as token ids, with what its reply needs to know of it."""

    ids: list[int]
    media: Media | None = None
    tools: Tools | None = None
    """Every chat has this, even with no tools in it, and no raw prompt has."""
    history: int | None = None
    """In a chat, how many of the ids a next turn will start with, whatever the template does to this reply."""
    end: str = ""
    """In a chat, the template's last words."""
    prefill: str = ""
    """The start of the reply that follows them."""
    infill: Infill | None = None
    """A prompt that asks to fill in the middle has this."""


@dataclass(frozen=True)
class Prompts:
    """Turns a model's texts, chats and images into prompts, and refuses those that it cannot take."""

    arch: str
    vocab: int
    context: int
    tokenizer_or_error: Tokenizer | NoTokenizer
    vision_encoder: VisionEncoder | None

    @property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self.tokenizer_or_error, NoTokenizer):
            raise NoTokenizer(str(self.tokenizer_or_error))
        return self.tokenizer_or_error

    def raw(self, prompt: str | Sequence[int], images: Images = None, name: str = "the prompt") -> Prompt:
        """Text gets the special tokens that the model wants, and at its start any images that it has no place for."""
        if isinstance(prompt, str):
            self.tokenizer.refuse_far_too_long(prompt, self.context, name)
            pictures = self._prepared(images)
            if pictures:
                prompt = marked_up(prompt, self._encoder().vision, self._markups(pictures))
            ids = self._encoded(self.tokenizer.encode(prompt, add_special_tokens=True))
            return self._with_pictures(self.checked(ids, name), pictures, expands=True)
        return self.with_images(self.checked(prompt, name), images, expands=True)

    def chat(self, messages: Messages, chat: Chat) -> Prompt:
        # An image's markup may depend on its size, so all are opened before any is put in its place.
        pictures = self._prepared(take_images(messages, str)[1])
        messages, _ = take_images(messages, iter(self._markups(pictures)).__next__)
        tools = Tools.checked(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        variables = {**checked_variables(chat.template_variables), "tools": tools.definitions}
        chat_prompt = self.tokenizer.chat_prompt(messages, variables, self.context)
        ids = self._encoded(chat_prompt.ids)
        earlier = self.checked(chat.earlier_tokens, "the earlier part of the prompt")
        if earlier:
            ids = earlier + ids[len(self.tokenizer.frame[0]) :]
        prompt = self._with_pictures(self.checked(ids), pictures, expands=True)
        history = chat_prompt.history + len(prompt.ids) - len(chat_prompt.ids)
        return replace(prompt, tools=tools, history=history, end=chat_prompt.end, prefill=chat_prompt.prefill)

    def around_gap(self, prefix: object, suffix: object) -> Prompt:
        """Asks for the text between two texts, in both of which the name of a marker token stays text."""
        if not isinstance(suffix, str):
            raise UsageError(f"suffix cannot be {suffix!r:.80}: it should be text.")
        if not isinstance(prefix, str):
            raise UsageError("suffix goes with a prompt of raw text, not with ids or a chat. Give text, or add --raw.")
        infill_format = self.tokenizer.infill_format()
        self.tokenizer.refuse_far_too_long(prefix + suffix, self.context)
        return Prompt(self.checked(self._encoded(infill_format.prompt(prefix, suffix))), infill=Infill())

    def laid_out(self, ids: Sequence[int], infill: object) -> Prompt:
        """Ids that the model's `InfillFormat` has made."""
        if not isinstance(infill, Infill):
            raise UsageError("infill is for servers that lay out a prompt themselves. Give a suffix.")
        return Prompt(self.checked(ids), history=infill.shared_tokens or None, infill=infill)

    def continuation(self, given: str | Sequence[int], name: str, prompt_tokens: int) -> list[int]:
        """The ids of a text that is to be scored after a prompt. It is encoded by itself."""
        if isinstance(given, str):
            self.tokenizer.refuse_far_too_long(given, self.context, name)
        ids = self.checked(self.tokenizer.encode(given) if isinstance(given, str) else given, name)
        if prompt_tokens + len(ids) > self.context:
            raise PromptTooLong.of(f"the prompt with {name}", prompt_tokens + len(ids), self.context)
        return ids

    def with_images(self, ids: list[int], images: Images, *, expands: bool) -> Prompt:
        return self._with_pictures(ids, self._prepared(images), expands=expands)

    def _prepared(self, images: Images) -> list[TiledImage]:
        return self._encoder().prepare(images) if images is not None and any_images(images) else []

    def _markups(self, pictures: Sequence[TiledImage]) -> list[str]:
        return [each.markup.replace(self._encoder().vision.placeholder, self._placeholder()) for each in pictures]

    def _with_pictures(self, ids: list[int], pictures: Sequence[TiledImage], *, expands: bool) -> Prompt:
        if not pictures:
            return Prompt(ids)
        encoder = self._encoder()
        (placeholder,) = self.tokenizer.encode(self._placeholder())
        if expands:
            ids = self.checked(expand(ids, placeholder, [tile for each in pictures for tile in each.tiles]))
        media = encoder.media(ids, placeholder, pictures)
        if encoder.vision.padding:
            (padding,) = self.tokenizer.encode(self._first_known(encoder.vision.padding))
            ids = [padding if token == placeholder else token for token in ids]
        return Prompt(ids, media)

    def _placeholder(self) -> str:
        vision = self._encoder().vision
        return self._first_known(vision.placeholder, vision.padding or vision.placeholder)

    def _first_known(self, *names: str) -> str:
        """The first of some names that is one token of the model."""
        for name in names:
            ids = self.tokenizer.encode(name)
            if len(ids) == 1 and ids[0] < self.vocab:
                return name
        raise InferError(f"the tokenizer lacks {names[0]}, which images need. Leave them out.")

    def checked(self, token_ids: Sequence[int], name: str = "the prompt") -> list[int]:
        try:
            if isinstance(token_ids, str | bytes | Mapping | Set):
                raise TypeError
            ids = [operator.index(token) for token in token_ids]
        except TypeError:
            raise UsageError(f"{token_ids!r:.80} is not a flat list of token ids. Messages go to `chat`.") from None
        self.refuse_unknown_ids(name, ids)
        if len(ids) > self.context:
            raise PromptTooLong.of(name, len(ids), self.context)
        return ids

    def refuse_unknown_ids(self, where: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.vocab:
                raise UsageError(f"{where} has the token id {token}. This model's are 0 to {self.vocab - 1}.")

    def _encoded(self, ids: list[int]) -> list[int]:
        """A tokenizer may have more tokens than its model has rows, which is a fault only once a text uses one."""
        highest = max(ids, default=0)
        if highest >= self.vocab:
            raise InferError(
                f"the model's tokenizer gives the token id {highest}, and its weights have ids 0 to {self.vocab - 1}. "
                "Use the tokenizer that came with the weights, or leave that token out of the text."
            )
        return ids

    def _encoder(self) -> VisionEncoder:
        if self.vision_encoder is None:
            raise InferError(f"a {self.arch} model takes no images here. Leave them out.")
        return self.vision_encoder


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and isinstance(next(iter(prompt), None), Mapping)


def any_images(images: Images) -> bool:
    return images is not None and (not isinstance(images, Sized) or len(images) > 0)

"""What has been said in a chat, and what of it the model is shown."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from infer.defaults import Defaults
from infer.errors import PromptTooLong

if TYPE_CHECKING:
    from infer.engine.stream import Stream
    from infer.model.model import Model

log = logging.getLogger("infer")


@dataclass(frozen=True)
class Exchange:
    """A message of the user, with its images and its reply."""

    text: str
    reply: str = ""
    images: tuple[Any, ...] = ()


@dataclass
class Conversation:
    """The history of a chat. When the context fills, the model is no longer shown the oldest exchanges."""

    model: Model
    options: Mapping[str, Any]
    system: str | None
    raw: bool
    """Each text is continued by itself, with no template and no history."""
    first_images: list[Any] = field(default_factory=list)
    """Those of the command line. They go with the oldest text that the model still sees."""
    next_images: list[Any] = field(default_factory=list)
    """They go with the next text."""
    think: bool | str | None = None
    history: list[Exchange] = field(default_factory=list)
    forgotten: int = 0
    """How many of the exchanges the model no longer sees."""

    def start(self, text: str) -> Stream:
        """Start the reply to a text. The model sees as much of the latest history as leaves space for the reply."""
        if self.raw:
            return self.model.stream(text, images=self.first_images + self.next_images, **self.options)
        reserved = self.model.context // 4
        if self.options.get("max_tokens") is not None:
            reserved = min(reserved, self.options["max_tokens"])
        options = dict(self.options)
        if self.think is not None:
            options["template_variables"] = Defaults(think=self.think).with_thinking({})
        latest = Exchange(text, images=tuple(self.next_images))
        for forgotten in range(self.forgotten, len(self.history) + 1):
            try:
                stream = self.model.stream(self.messages([*self.history[forgotten:], latest])[:-1], **options)
            except PromptTooLong:
                if forgotten == len(self.history):  # The text is too long by itself, which costs no history.
                    raise
                continue
            if stream.prompt_tokens + reserved <= self.model.context:
                break
        if forgotten > self.forgotten:
            log.warning("the context is full, so the model forgets the oldest %d of the exchanges.", forgotten)
            self.forgotten = forgotten
        return stream

    def add(self, text: str, reply: str) -> None:
        self.history.append(Exchange(text, reply, tuple(self.next_images)))
        self.next_images = []

    def restart(self, history: list[Exchange]) -> None:
        self.history = history
        self.forgotten = 0
        self.first_images = []
        self.next_images = []

    def messages(self, exchanges: list[Exchange]) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = [] if self.system is None else [{"role": "system", "content": self.system}]
        for number, exchange in enumerate(exchanges):
            images = [*(() if number else self.first_images), *exchange.images]
            parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": exchange.text}]
            messages.append({"role": "user", "content": parts if images else exchange.text})
            messages.append({"role": "assistant", "content": exchange.reply})
        return messages

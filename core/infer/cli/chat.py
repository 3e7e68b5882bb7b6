"""The interactive chat on a terminal."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from infer.cli.output import note
from infer.cli.prompt import refuse_stray_bytes
from infer.cli.reply import note_speed, report_cut, show_reply
from infer.cli.signals import Terminated
from infer.errors import InferError, PromptTooLong

if TYPE_CHECKING:
    from infer.engine.stream import Stream
    from infer.model.model import Model

log = logging.getLogger("infer")

END_OF_INPUT = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
_PROMPT = "> "


@dataclass
class Conversation:
    """The history of a chat, whose oldest exchanges are dropped when the context fills."""

    model: Model
    options: Mapping[str, Any]
    system: str | None
    raw: bool
    """Each text is continued by itself, with no template and no history."""
    images: list[Any] = field(default_factory=list)
    """They go with the oldest text that the model still sees."""
    history: list[tuple[str, str]] = field(default_factory=list)
    """Each message of the user, with its reply."""

    def start(self, text: str) -> Stream:
        """Start the reply to a text. The model sees as much of the latest history as leaves space for the reply."""
        if self.raw:
            return self.model.stream(text, images=self.images, **self.options)
        reserved = self.model.context // 4
        if self.options.get("max_tokens") is not None:
            reserved = min(reserved, self.options["max_tokens"])
        for dropped in range(len(self.history) + 1):
            try:
                stream = self.model.stream(self._messages(self.history[dropped:], text), **self.options)
            except PromptTooLong:
                if dropped == len(self.history):  # The text is too long by itself, which costs no history.
                    raise
                continue
            if stream.prompt_tokens + reserved <= self.model.context:
                break
        if dropped:
            log.warning("the context is full, so the model forgets the oldest %d of the exchanges.", dropped)
            del self.history[:dropped]
        return stream

    def _messages(self, history: list[tuple[str, str]], text: str) -> list[dict[str, Any]]:
        texts = [*(each for exchange in history for each in exchange), text]
        messages: list[dict[str, Any]] = [
            {"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)
        ]
        if self.images:
            images = [{"type": "image", "image": image} for image in self.images]
            messages[0]["content"] = [*images, {"type": "text", "text": texts[0]}]
        return messages if self.system is None else [{"role": "system", "content": self.system}, *messages]


def chat(conversation: Conversation) -> None:
    """Answer each line until the input ends. Ctrl-C drops the line that is being typed, or stops the reply."""
    if sys.stdout.isatty():
        with suppress(ImportError):  # It gives `input` line editing. Windows has that without it.
            importlib.import_module("readline")
    while True:
        try:
            text = _read_line()
            if text.strip():
                _answer(conversation, text)
        except Terminated:
            raise
        except KeyboardInterrupt:
            note()
        except EOFError:
            note()
            return
        except UnicodeDecodeError as error:
            note(f"error: that line is not valid {error.encoding}. Check the terminal's encoding.")
        except InferError as error:
            note(f"error: {error}")


def _read_line() -> str:
    if sys.stdout.isatty():
        return input(_PROMPT)
    note(_PROMPT, end="")  # `input` would put it among the replies.
    return input()


def _answer(conversation: Conversation, text: str) -> None:
    refuse_stray_bytes("that line", text)
    stream = conversation.start(text)
    pieces: list[str] = []
    try:
        show_reply(stream, pieces)
        report_cut(stream.finish(), conversation.options, conversation.model.context)
    except Terminated:
        raise
    except KeyboardInterrupt:
        note_speed(stream)
    finally:
        if pieces:
            conversation.history.append((text, "".join(pieces)))

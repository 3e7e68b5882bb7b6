"""The commands of the terminal's chat."""

from __future__ import annotations

import difflib
import inspect
import re
from collections.abc import Callable

from infer.cli.choice import ModelChoice
from infer.cli.conversation import Conversation
from infer.cli.output import explain, note
from infer.cli.saved_chat import load_chat, save_chat
from infer.errors import InferError, UsageError

_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)
_THINKING: dict[str, bool | str | None] = {"on": True, "off": False, "default": None}
_THINKING |= {effort: effort for effort in ("low", "medium", "high")}
_KEYS = (
    "Alt-Enter starts a new line, and all between two triple quotes is one message.",
    "The arrows bring back earlier messages, and Ctrl-C stops a reply.",
    "Start with // to send a message that looks like a command.",
)


class Commands:
    """Each command is a method that takes the rest of its line. Its docstring is its line of `/help`."""

    def __init__(self, conversation: Conversation, choice: ModelChoice) -> None:
        self._conversation = conversation
        self._choice = choice
        self._always_raw = conversation.raw and conversation.model.tokenizer.has_chat_template
        methods = self.clear, self.system, self.image, self.model, self.think, self.save, self.load, self.help, self.bye
        self.by_name: dict[str, Callable[[str], None]] = {method.__name__: method for method in methods}

    def run(self, line: str) -> bool:
        """Carry out a line that is a command, and say whether it was one."""
        command = _COMMAND.fullmatch(line.strip())
        if not command:
            return False
        name = {"?": "help", "exit": "bye", "quit": "bye"}.get(command[1].lower(), command[1].lower())
        if name not in self.by_name:
            close = difflib.get_close_matches(name, self.by_name, n=1)
            hint = f"Did you mean /{close[0]}?" if close else "See /help."
            raise UsageError(f"there is no command /{name}. {hint} To send it as a message, start with //.")
        try:
            self.by_name[name](command[2] or "")
        except (OSError, MemoryError) as error:  # The conversation would end with the chat.
            raise InferError(explain(error)) from error
        return True

    def clear(self, _: str) -> None:
        """/clear: Start again, with the same system message."""
        self._conversation.restart([])
        note("The conversation is cleared.")

    def system(self, text: str) -> None:
        """/system [TEXT]: Show or set the system message. With "" it is the model's own again."""
        conversation = self._conversation
        if text:
            self._need_template("/system")
            conversation.system = _unquoted(text) or None
        system = self._choice.defaults.system if conversation.system is None else conversation.system
        note(f"The system message is: {system}" if system else "No system message is set.")

    def image(self, path: str) -> None:
        """/image FILE: Add an image to the next message. With no file, take such images away."""
        from infer.model.vision.images import open_image

        images = self._conversation.next_images
        images[:] = [*images, open_image(_unquoted(path))] if path else []
        note(f"Images for the next message: {len(images)}.")

    def model(self, name: str) -> None:
        """/model [MODEL]: Show the model, or go on with another."""
        if name:
            self._switch_to(self._choice.for_another_model(_unquoted(name)).resolved())
        model = self._conversation.model
        note(f"{self._choice.name()} on {model.backend}, {model.device}, with a context of {model.context}.")

    def think(self, level: str) -> None:
        """/think [on|off|low|medium|high|default]: Show or set whether the model reasons first."""
        if level:
            self._need_template("/think")
            if level.lower() not in _THINKING:
                raise UsageError(f"/think takes one of {', '.join(_THINKING)}, not {level!r:.80}.")
            self._conversation.think = _THINKING[level.lower()]
        note(f"Thinking: {next(name for name, value in _THINKING.items() if value == self._conversation.think)}.")

    def save(self, path: str) -> None:
        """/save FILE: Write the whole conversation, with its images."""
        save_chat(self._conversation, _file_for("/save", path))
        note(f"Exchanges saved: {len(self._conversation.history)}.")

    def load(self, path: str) -> None:
        """/load FILE: Go on with a saved conversation, in the place of this one."""
        self._need_template("/load")
        self._conversation.system, history = load_chat(_file_for("/load", path))
        self._conversation.restart(history)
        note(f"Exchanges loaded: {len(history)}.")
        if history:
            note(f"> {history[-1].text}\n{history[-1].reply}", dim=True)

    def help(self, _: str) -> None:
        """/help: List these commands."""
        for method in self.by_name.values():
            note(inspect.getdoc(method) or f"/{method.__name__}")
        note("\n" + "\n".join(_KEYS))

    def bye(self, _: str) -> None:
        """/bye: Leave."""
        raise EOFError

    def _switch_to(self, choice: ModelChoice) -> None:
        """The two models may not fit together, so the old one is closed first, and comes back if the new one fails."""
        if choice.trace()[0].graph.has_pooling:
            raise UsageError(f"{choice.name()} writes no text. Name a language model.")
        self._conversation.model.close()
        try:
            self._load(choice)
        except BaseException:
            try:
                self._load(self._choice)
            except InferError as error:
                raise InferError(
                    f"the earlier model cannot be loaded again: {error} The conversation is kept: use /model or /save."
                ) from error
            raise

    def _load(self, choice: ModelChoice) -> None:
        conversation = self._conversation
        conversation.model, _ = choice.load()
        if not (conversation.model.tokenizer.has_chat_template or self._always_raw):
            note("It has no chat template, so it continues each message by itself.")
        conversation.raw = self._always_raw or not conversation.model.tokenizer.has_chat_template
        conversation.forgotten = 0
        self._choice = choice

    def _need_template(self, command: str) -> None:
        if self._conversation.raw:
            raise UsageError(f"{command} needs a chat template, and this chat uses none.")


def _file_for(command: str, path: str) -> str:
    if not path:
        raise UsageError(f"{command} needs a file, as in `{command} chat.json`.")
    return _unquoted(path)


def _unquoted(text: str) -> str:
    """A file that is dragged onto a terminal comes in quotes."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" and text[0] not in text[1:-1] else text

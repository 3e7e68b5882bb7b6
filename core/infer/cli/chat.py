"""The interactive chat on a terminal."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from infer.cli.chat_commands import Commands
from infer.cli.choice import ModelChoice
from infer.cli.conversation import Conversation
from infer.cli.output import note
from infer.cli.prompt import refuse_stray_bytes
from infer.cli.reply import constraint_in, note_speed, report_cut, show_reply
from infer.cli.signals import Terminated
from infer.errors import InferError

if TYPE_CHECKING:
    from prompt_toolkit.key_binding import KeyPressEvent

_PROMPT = "> "
_NEXT_LINE = ". "
_QUOTES = '"""'

ReadLine = Callable[[str], str]
"""Shows a prompt, and returns what is typed after it."""


def chat(conversation: Conversation, choice: ModelChoice) -> None:
    """Answer each message until the input ends. Ctrl-C drops the one that is being typed, or stops the reply."""
    commands = Commands(conversation, choice)
    read_line = _line_editor(commands.by_name) if _can_draw() else _read_plainly
    model = conversation.model
    note(f"{choice.name()} on {model.backend}, {model.device}. Ctrl-C stops a reply, /bye leaves, and /help has more.")
    while True:
        try:
            _take(read_line, commands, conversation)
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


def _take(read_line: ReadLine, commands: Commands, conversation: Conversation) -> None:
    text = read_line(_PROMPT)
    is_closed = text.count(_QUOTES) == 2 and text.rstrip().endswith(_QUOTES)
    is_quoted = text.lstrip().startswith(_QUOTES) and (text.count(_QUOTES) == 1 or is_closed)
    if is_quoted:
        text = text.lstrip().removeprefix(_QUOTES)
        while not text.rstrip().endswith(_QUOTES):
            text += "\n" + read_line(_NEXT_LINE)
        text = text.rstrip().removesuffix(_QUOTES).strip("\n")
    refuse_stray_bytes("that line", text)
    if not text.strip() or (not is_quoted and commands.run(text)):
        return
    is_escaped = not is_quoted and text.startswith("//") and text[2:3].isalpha()
    _answer(conversation, text[1:] if is_escaped else text)


def _can_draw() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def _line_editor(commands: Iterable[str]) -> ReadLine:
    """Its history lasts as long as the chat, and is never written to disk."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()

    @keys.add("escape", "enter")
    def start_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    completer = WordCompleter([f"/{name}" for name in commands], sentence=True)
    session = PromptSession[str](
        multiline=True,
        key_bindings=keys,
        completer=completer,
        complete_while_typing=False,
        prompt_continuation=_NEXT_LINE,
    )
    return lambda prompt: session.prompt(prompt, handle_sigint=False)


def _read_plainly(prompt: str) -> str:
    note(prompt, end="")  # `input` would put it among the replies.
    return input()


def _answer(conversation: Conversation, text: str) -> None:
    stream = conversation.start(text)
    is_prose = not (conversation.raw or constraint_in(conversation.options))
    pieces: list[str] = []
    try:
        show_reply(stream, pieces, as_markdown=is_prose and _can_draw())
        report_cut(stream.finish(), conversation.options, conversation.model.context)
    except Terminated:
        raise
    except KeyboardInterrupt:
        note_speed(stream)
    finally:
        if pieces:
            conversation.add(text, "".join(pieces))

"""Finds the command that a command line means, and runs it with the plugins as its `click` object."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence

import click

from infer.cli.ask import ask
from infer.cli.output import console, explain, note
from infer.cli.status import status_line
from infer.errors import UsageError
from infer.plugins import Plugins
from infer.user_files import tracking_inputs

_FAILED = 1
_WRONG_USAGE = 2
_PIPE_CLOSED = 141  # As a shell reports SIGPIPE.


def dispatch(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    if len(arguments) <= 2 and list(arguments[:1]) == ["help"]:
        arguments = [*arguments[1:], "--help"]
    words, first, debug = _scan(arguments)
    with console(debug=debug), status_line(), tracking_inputs():
        try:
            plugins = Plugins()
            # Listing the commands imports them all, which a prompt of several words need not wait for.
            if first is not None and " " not in words[first] and words[first] in plugins.commands.names:
                command = plugins.commands[words.pop(first)]
                name = f"infer {command.name}"
            else:
                command = ask
                name = "infer"
            with command.make_context(name, words, obj=plugins, help_option_names=["-h", "--help"]) as context:
                command.invoke(context)
            sys.stdout.flush()
        except click.exceptions.Exit as done:
            return done.exit_code
        except KeyboardInterrupt:
            note()  # The shell's prompt starts a line.
            raise
        except BrokenPipeError:
            return _PIPE_CLOSED
        except Exception as error:
            if debug:
                note(traceback.format_exc(), end="")
            note(f"error: {explain(error)}")
            return _WRONG_USAGE if isinstance(error, UsageError | click.UsageError) else _FAILED
    return 0


def _scan(arguments: Sequence[str]) -> tuple[list[str], int | None, bool]:
    """Return the words without `--debug`, the index of the one that may name a subcommand, and whether to debug.

    A `click.Group` would not do: it allows neither a prompt in a subcommand's place nor a subcommand's flags before it.
    """
    valued = {name for flag in ask.params if isinstance(flag, click.Option) and not flag.is_flag for name in flag.opts}
    words: list[str] = []
    first = None
    debug = False
    is_value = False
    for index, word in enumerate(arguments):
        if is_value:
            is_value = False
        elif word == "--":
            return [*words, *arguments[index:]], first, debug
        elif word == "--debug":
            debug = True
            continue
        elif word.startswith("-"):
            is_value = word in valued
        elif first is None:
            first = len(words)
        words.append(word)
    return words, first, debug

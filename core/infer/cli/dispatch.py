"""Finds the command that a command line means, and runs it with the plugins as its `click` object."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import click

from infer.cli.ask import ask
from infer.cli.failures import report
from infer.cli.output import console, note
from infer.cli.signals import Signals
from infer.cli.slips import refuse_flags_in_prompt
from infer.plugins import Plugins
from infer.user_files import tracking_inputs


def dispatch(arguments: Sequence[str], signals: Signals) -> int:
    if len(arguments) <= 2 and list(arguments[:1]) == ["help"]:
        arguments = [*arguments[1:], "--help"]
    words, first, debug = _scan(arguments)
    with console(debug=debug), tracking_inputs():
        try:
            plugins = Plugins()
            if first is not None and words[first] in plugins.commands.names:
                command = plugins.commands[words.pop(first)]
                name = f"infer {command.name}"
            else:
                command, name = ask, "infer"
                refuse_flags_in_prompt(words, ask)
            with command.make_context(name, words, obj=plugins, help_option_names=["-h", "--help"]) as context:
                command.invoke(context)
            sys.stdout.flush()
        except click.exceptions.Exit as done:
            return done.exit_code
        except KeyboardInterrupt:
            note()  # The shell's prompt starts a line.
            raise
        except Exception as error:
            if signals.just_came:
                raise
            return report(error, debug=debug)
    return 0


def _scan(arguments: Sequence[str]) -> tuple[list[str], int | None, bool]:
    """The words without `--debug`, the place of the one that may name a subcommand, and whether `--debug` was there.

    A `click.Group` would not do: it allows neither a prompt in a subcommand's place nor a subcommand's flags before it.
    """
    valued = {name for flag in ask.params if isinstance(flag, click.Option) and not flag.is_flag for name in flag.opts}
    words: list[str] = []
    first, debug, is_value = None, False, False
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

"""Slips on a command line that would otherwise pass unseen."""

from __future__ import annotations

import copy
import difflib
import itertools
import logging
import os
import re
from collections.abc import Sequence

import click

from infer.errors import UsageError

log = logging.getLogger("infer")

_TYPESET_DASHES = "‐‑–—−"
_INPUT_METAVAR = re.compile(r"MODEL|FILE|TEXT|KEY|REPO|STAGE|…")
"""How help shows a flag that takes an input or a list. For a number or a choice, a later flag overrides an earlier."""


def refuse_repeated_inputs(words: Sequence[str], context: click.Context) -> None:
    """Refuse two values for a flag that takes one input, of which `click` would keep only the last."""
    parser = context.command.make_parser(context)
    options = [flag for flag in context.command.params if isinstance(flag, click.Option)]
    singles = [flag for flag in options if not flag.multiple and _INPUT_METAVAR.search(flag.metavar or "")]
    for flag in singles:
        repeatable = copy.copy(flag)
        repeatable.multiple = True
        repeatable.add_to_parser(parser, context)
    given, _, _ = parser.parse_args(list(words))
    for flag in singles:
        values = given.get(flag.name or "", [])
        if len(set(values)) > 1:
            raise UsageError(
                f"{'/'.join(flag.opts)} is given {len(values)} times, and `{context.command_path}` takes one. "
                "Leave out the others."
            )


def refuse_flags_in_prompt(words: Sequence[str], command: click.Command) -> None:
    """Whatever follows `--` is meant as the prompt."""
    flags = [flag for flag in command.params if isinstance(flag, click.Option)]
    names = {name.lstrip("-"): name for flag in flags for name in (*flag.opts, *flag.secondary_opts)}
    pairs = {flag.opts[0]: flag.secondary_opts[0] for flag in flags if flag.secondary_opts}
    valued = {name for flag in flags if not flag.is_flag for name in flag.opts}
    for before, word in itertools.pairwise(["", *itertools.takewhile(lambda word: word != "--", words)]):
        if before in valued:
            continue
        name = names.get(word.lstrip("-" + _TYPESET_DASHES).partition("=")[0])
        if name and word.startswith(tuple(_TYPESET_DASHES)):
            raise UsageError(f"{word} starts with a dash from a word processor. Type {name}.")
        if before in pairs and word.lower() in ("true", "false"):
            raise UsageError(f"{before} takes no value. Give {before} or {pairs[before]} by itself.")
        if word.startswith("-") and " " in word.partition("=")[0] and word[:2] not in valued:
            raise UsageError(f"{word!r:.80} is not a flag. If it is the prompt, put it last, after --.")


def refuse_unless_prompt(word: str, commands: Sequence[str]) -> None:
    """With no model named, the first word may have been meant as a model or as a command."""
    if word.lower().endswith(".gguf") or os.path.isfile(os.path.join(word, "config.json")):
        raise UsageError(f"no model was given. If {word} is one, put -m before it.")
    if word not in commands and (close := difflib.get_close_matches(word.lower(), commands, n=1, cutoff=0.7)):
        raise UsageError(f"unknown command {word!r}. Did you mean `infer {close[0]}`? A prompt needs a model: add -m.")


def warn_of_foreign_command(words: Sequence[str]) -> None:
    if list(words) in (["chat"], ["run"]):
        log.warning("%r is no command, so it is taken as the prompt. For a chat, leave it out.", words[0])

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Sequence, Set

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.flags import json_flag
from infer.cli.help import Command
from infer.cli.output import line_numbers, show_json
from infer.cli.prompt import filled_lines, name_of, read_text
from infer.errors import UsageError

log = logging.getLogger("infer")

_AT_A_TIME = 128


def pooling_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags that say how the texts of an embedding model or a reranker are prepared."""
    flags = (
        click.option("--truncate", is_flag=True, help="Cut an input that is too long, in place of refusing it."),
        click.option("--prompt-name", metavar="NAME", help="Use one of the model's own prompts, such as query."),
        click.option("--prompt", metavar="TEXT", help="Use this prompt or instruction, in place of the default one."),
    )
    for flag in reversed(flags):
        command = flag(command)
    return command


@click.command(cls=Command)
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@model_flags
@click.option("-f", "--file", "files", metavar="FILE", multiple=True, help="Embed each line of a file; - is stdin.")
@pooling_flags
@json_flag
def embed(
    *,
    texts: tuple[str, ...],
    choice: ModelChoice,
    files: tuple[str, ...],
    truncate: bool,
    prompt_name: str | None,
    prompt: str | None,
    as_json: bool,
) -> None:
    """Turn texts into vectors of unit length.

    Each argument is a text, and so is each line of the files, or of stdin, that is not blank. Each vector is printed
    as a JSON list on a line of its own; --json prints one list of them all.
    """
    from infer.model.pooling_inputs import PoolingRequest

    given, places = gather_texts(texts, files, "embed")
    request = PoolingRequest(given, places, truncate=truncate, prompt_name=prompt_name, prompt=prompt)
    with choice.load()[0] as model:
        inputs = list(model.pooling_inputs(request))
        batches = (model.run_pooling(inputs[at : at + _AT_A_TIME]) for at in range(0, len(inputs), _AT_A_TIME))
        vectors = ([float(str(value)) for value in vector] for batch in batches for vector in batch)
        if as_json:
            show_json(list(vectors))
        for vector in vectors:
            show_json(vector)


def gather_texts(arguments: Sequence[str], files: Sequence[str], verb: str) -> tuple[list[str], list[str]]:
    """Return the arguments and the lines of the files, or else those of stdin, and the place that each came from."""
    texts = list(arguments)
    places = [f"argument {number}" for number in range(1, len(texts) + 1)]
    for file in files if arguments or files or sys.stdin.isatty() else ("-",):
        lines = dict(filled_lines(read_text(file)))
        _warn_of_blank_lines(file, lines.keys())
        for number, line in lines.items():
            places.append(f"line {number} of {name_of(file)}")
            texts.append(line)
    if not texts:
        raise UsageError(f"there is nothing to {verb}. Give texts as arguments, with --file, or through a pipe.")
    return texts, places


def _warn_of_blank_lines(file: str, filled: Set[int]) -> None:
    """A blank line before a text moves that text's result up by a row."""
    blanks = [number for number in range(1, max(filled, default=0)) if number not in filled]
    if blanks:
        log.warning(
            "%s is blank at %s. A blank line gets no result, so later results are not on their texts' rows.",
            name_of(file),
            line_numbers(blanks),
        )

from __future__ import annotations

import logging
import sys
from collections.abc import Set

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.flags import json_flag
from infer.cli.help import Command
from infer.cli.output import line_numbers, show_json
from infer.cli.prompt import filled_lines, name_of, read_text
from infer.errors import InferError, UsageError

log = logging.getLogger("infer")

_AT_A_TIME = 64


@click.command(cls=Command)
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@model_flags
@click.option("-f", "--file", "files", metavar="FILE", multiple=True, help="Embed each line of a file; - is stdin.")
@json_flag
def embed(*, texts: tuple[str, ...], choice: ModelChoice, files: tuple[str, ...], as_json: bool) -> None:
    """Turn texts into vectors of unit length.

    Each argument is a text, and so is each line of the files, or of stdin, that is not blank. Each vector is printed
    as a JSON list on a line of its own; --json prints one list of them all.
    """
    inputs = list(texts)
    places = [f"argument {number}" for number in range(1, len(texts) + 1)]
    for file in files if texts or files or sys.stdin.isatty() else ("-",):
        lines = dict(filled_lines(read_text(file)))
        _warn_of_blank_lines(file, lines.keys())
        for number, line in lines.items():
            places.append(f"line {number} of {name_of(file)}")
            inputs.append(line)
    if not inputs:
        raise UsageError("there is nothing to embed. Give texts as arguments, with --file, or through a pipe.")

    model, _ = choice.load()
    with model:
        model.embed([])  # A model that cannot embed says so, before any text is blamed.
        lists = [model.tokenizer.encode(text, add_special_tokens=True) for text in inputs]
        for place, ids in zip(places, lists, strict=True):
            if not 0 < len(ids) <= model.context:
                raise InferError(f"{place} has {len(ids)} tokens, and the model takes 1 to {model.context}. Change it.")
        batches = (model.embed(lists[start : start + _AT_A_TIME]) for start in range(0, len(lists), _AT_A_TIME))
        vectors = ([float(str(value)) for value in vector] for batch in batches for vector in batch)
        if as_json:
            show_json(list(vectors))
        for vector in vectors:
            show_json(vector)


def _warn_of_blank_lines(file: str, filled: Set[int]) -> None:
    """A blank line before a text moves that text's vector up by a row."""
    blanks = [number for number in range(1, max(filled, default=0)) if number not in filled]
    if blanks:
        log.warning(
            "%s is blank at %s. A blank line gets no vector, so later vectors are not on their texts' rows.",
            name_of(file),
            line_numbers(blanks),
        )

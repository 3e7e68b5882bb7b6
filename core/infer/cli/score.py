"""`infer score` and `infer perplexity`."""

from __future__ import annotations

import math
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.flags import json_flag
from infer.cli.help import Command
from infer.cli.output import note, progress, show, show_json, show_table
from infer.cli.prompt import read_text, without_blank_ends
from infer.cli.records import Record, read_lines
from infer.errors import InferError, UsageError

if TYPE_CHECKING:
    from infer.model.model import Model

_WINDOW = 2048


@click.command(cls=Command)
@click.argument("texts", nargs=-1, metavar="[PROMPT CONTINUATION...]")
@model_flags
@click.option("-f", "--file", metavar="FILE", help="JSON Lines of a prompt and its continuations; - is stdin.")
@json_flag
def score(*, texts: tuple[str, ...], choice: ModelChoice, file: str | None, as_json: bool) -> None:
    """Show how likely each continuation of a prompt is.

    Each line of a file, or of stdin, is {"prompt": ..., "continuations": [...]}, and gets a line of JSON.
    """
    if len(texts) == 1 or (texts and file) or not (texts or file or not sys.stdin.isatty()):
        raise UsageError("give a prompt and its continuations as arguments, or else JSON Lines with --file or a pipe.")
    lines = [] if texts else read_lines(file or "-")
    if not lines and not texts:
        raise UsageError(
            'there is nothing to score. Give lines such as {"prompt": "2 + 2 =", "continuations": [" 4"]}.'
        )
    failures = 0
    with choice.load()[0] as model:
        if texts and as_json:
            show_json(_scores(model, texts[0], texts[1:]))
        elif texts:
            scores = _scores(model, texts[0], texts[1:])
            rows = zip(texts[1:], scores["logprobs"], scores["totals"], strict=True)
            table = [(repr(text), len(each), f"{total:.4f}") for text, each, total in rows]
            show_table([("continuation", "tokens", "log-probability"), *table], numbers=True)
        for line in lines:
            result = line.result(partial(_answer, model))
            if "error" in result:
                failures += 1
                note(f"line {line.number}: {result['error']}")
            show_json(result)
    if failures:
        raise InferError(f"{failures} of {len(lines)} lines failed. Mend them, and run it again.")


def _answer(model: Model, request: Record) -> Record:
    if request.keys() != {"prompt", "continuations"}:
        raise UsageError('it needs "prompt" and "continuations", and may have only "id" besides.')
    return _scores(model, **request)


def _scores(model: Model, prompt: Any, continuations: Any) -> Record:
    logprobs = [each.tolist() for each in model.score(prompt, continuations)]
    return {"logprobs": logprobs, "totals": list(map(math.fsum, logprobs))}


@click.command(cls=Command)
@click.argument("sources", nargs=-1, metavar="[FILE]...")
@model_flags
@click.option("-f", "--file", "files", metavar="FILE", multiple=True, help="Another file of text; - is stdin.")
@click.option("--window", type=click.IntRange(2), metavar="N", help=f"Tokens read together. Default: {_WINDOW}.")
@json_flag
def perplexity(
    *, sources: tuple[str, ...], files: tuple[str, ...], choice: ModelChoice, window: int | None, as_json: bool
) -> None:
    """Measure a model's perplexity on text files, or on stdin.

    The text is cut into windows. Each starts with BOS if the model wants one, or else with the token before it.
    """
    if not (sources or files) and sys.stdin.isatty():
        raise UsageError("there is no text. Name a file, or pipe it in.")
    texts = [without_blank_ends(read_text(file)) for file in (*sources, *files) or ["-"]]
    text = "\n\n".join(filter(None, texts))
    if not text:
        raise UsageError("the text is empty. Name a file that has some, or pipe it in.")
    with choice.load()[0] as model:
        tokenizer = model.tokenizer
        size = window or min(_WINDOW, model.context)
        if not 2 <= size <= model.context:
            raise UsageError(f"a window of {size} tokens cannot be used in a context of {model.context}. Change one.")
        bos = [token for token in tokenizer.encode("", add_special_tokens=True)[:1] if token == tokenizer.bos_id]
        ids = bos + tokenizer.encode(text, parse_special=False)
        count = len(ids) - 1
        if count < 1:
            raise UsageError("the text has no token to predict. Give a longer one.")
        total = 0.0
        with progress("tokens", count) as advance:
            for start in range(1, len(ids), size - 1):
                (logprobs,) = model.score(bos or [ids[start - 1]], [ids[start : start + size - 1]])
                total += math.fsum(logprobs)
                advance(len(logprobs))
    result = math.exp(min(-total / count, 700))
    if as_json:
        show_json({"perplexity": result, "tokens": count, "window": size})
    else:
        show(f"{result:.4f}")

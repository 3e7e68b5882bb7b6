"""`infer batch`."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

from infer.backend import DeviceLost
from infer.cli.choice import ModelChoice, model_flags
from infer.cli.deployment import deployment_flags
from infer.cli.flags import option_flags
from infer.cli.help import Command
from infer.cli.journal import Journal, Result
from infer.cli.output import note, show_json
from infer.cli.progress import progress
from infer.cli.records import Line, read_lines
from infer.cluster import Answerer, Deployment
from infer.engine.options import Options
from infer.errors import InferError, UsageError, unknown

_CHANGE_RESULTS = ("context", "kv_dtype", "activations", "mmproj", "image_tokens")


@click.command(cls=Command)
@click.argument("source", metavar="[REQUESTS]", required=False)
@option_flags
@model_flags
@click.option("-f", "--file", metavar="FILE", help="The requests, if they are not the argument; - is stdin.")
@click.option("-o", "--output", type=Path, metavar="FILE", help="Where results go. A run that was stopped goes on.")
@deployment_flags
def batch(
    *,
    source: str | None,
    file: str | None,
    output: Path | None,
    choice: ModelChoice,
    options: Mapping[str, object],
    deployment: Deployment | None,
) -> None:
    """Answer each line of a JSON Lines file, or of stdin.

    A line has "prompt" (raw text or token ids) or "messages", and may have an "id" and any generation options.
    """
    from concurrent.futures import ThreadPoolExecutor, as_completed

    if (source and file) or not (source or file or not sys.stdin.isatty()):
        raise UsageError("give one JSON Lines file of requests, or pipe them in.")
    if not (lines := list(read_lines(source or file or "-"))):
        raise UsageError('there are no requests. Give a line for each, such as {"prompt": "Hello"}.')
    settings = {name: value for name, value in choice.settings.items() if name in _CHANGE_RESULTS}
    common = json.dumps([choice.source(), choice.preset, settings, options], sort_keys=True, default=str)
    digests = {line.number: hashlib.sha256((common + line.text).encode()).hexdigest()[:16] for line in lines}
    journal = Journal(output, digests) if output else None
    if journal and journal.results:
        note(f"{len(journal.results)} of {len(lines)} requests are answered in {output} already.")
    if not (left := [line for line in lines if not (journal and line.number in journal.results)]):
        return

    failures = 0
    with ExitStack() as last, _loaded(choice, deployment) as (model, at_once):
        workers = ThreadPoolExecutor(at_once)
        last.callback(workers.shutdown, cancel_futures=True)  # They end only when the model is closed.
        with progress("requests", len(lines), len(lines) - len(left)) as advance:
            answers = [workers.submit(_answer, model, line, options) for line in left]
            for answer in as_completed(answers) if journal else answers:
                result = answer.result()
                (journal.add if journal else show_json)(result | {"request": digests[result["line"]]})
                if "error" in result:
                    failures += 1
                    note(f"line {result['line']}: {result['error']}")
                advance(1)
    if journal:
        journal.tidy()
    if failures:
        raise InferError(f"{failures} of {len(lines)} requests failed. Mend those lines, and run it again.")


@contextmanager
def _loaded(choice: ModelChoice, deployment: Deployment | None) -> Iterator[tuple[Answerer, int]]:
    """The model, and how many requests it runs at once."""
    if deployment:
        with choice.plugins.clusters["ray"].answerer(deployment, choice) as replicas:
            yield replicas
    else:
        with choice.load()[0] as model:
            yield model, model.settings.sequences


def _answer(model: Answerer, line: Line, options: Mapping[str, Any]) -> Result:
    from infer.text.reply import Chat

    result: Result = {"line": line.number}
    try:
        request = {name: value for name, value in line.record().items() if value is not None}
        result |= {name: request.pop(name) for name in ("id", "custom_id") if name in request}
        prompt, messages = request.pop("prompt", None), request.pop("messages", None)
        if (prompt is None) == (messages is None):
            raise UsageError('it needs either "prompt" or "messages".')
        if stray := request.keys() - {*Options.model_fields, *Chat.__dataclass_fields__}:
            raise unknown("option", min(stray), Options.model_fields)
        given = {**options, **request}
        completion = model.chat(messages, **given) if prompt is None else model.generate(prompt, **given)
    except DeviceLost:
        raise
    except InferError as error:
        return result | {"error": str(error)}
    return result | dataclasses.asdict(completion)

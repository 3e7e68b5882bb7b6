"""`infer batch`."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.deployment import deployment_flags
from infer.cli.flags import option_flags
from infer.cli.help import Command
from infer.cli.journal import Journal
from infer.cli.output import note, show_json
from infer.cli.progress import progress
from infer.cli.records import Record, read_lines
from infer.cluster import Answerer, Deployment
from infer.errors import InferError, UsageError, unknown

if TYPE_CHECKING:
    from concurrent.futures import Future

_WAIT_S = 0.2
_CHANGE_RESULTS = ("context", "kv_dtype", "activations", "mmproj", "image_tokens")


@click.command(cls=Command)
@click.argument("source", metavar="[REQUESTS]", required=False)
@option_flags
@model_flags
@click.option("-f", "--file", metavar="FILE", help="The requests, if they are not the argument; - is stdin.")
@click.option("-o", "--output", metavar="FILE", help="Where results go. A run that was stopped goes on.")
@deployment_flags
def batch(
    *,
    source: str | None,
    file: str | None,
    output: str | None,
    choice: ModelChoice,
    options: Mapping[str, object],
    deployment: Deployment | None,
) -> None:
    """Answer each line of a JSON Lines file, or of stdin.

    A line has "prompt" (raw text or token ids) or "messages", and may have an "id" and any generation options.
    """
    from concurrent.futures import ThreadPoolExecutor

    if (source and file) or not (source or file or not sys.stdin.isatty()):
        raise UsageError("give one JSON Lines file of requests, or pipe them in.")
    if not (lines := read_lines(source or file or "-")):
        raise UsageError('there are no requests. Give a line for each, such as {"prompt": "Hello"}.')
    settings = {name: value for name, value in choice.settings.items() if name in _CHANGE_RESULTS}
    common = json.dumps([choice.source(), choice.preset, settings, options], sort_keys=True, default=str)
    digests = {line.number: _digest(common + line.text) for line in lines}
    journal = None if output is None or output == "-" else Journal(output, digests)
    if journal and journal.results:
        note(f"{len(journal.results)} of {len(lines)} requests are answered in {output} already.")
    if not (left := [line for line in lines if not (journal and line.number in journal.results)]):
        return

    failures = 0
    with ExitStack() as last, _loaded(choice, deployment) as (model, at_once):
        workers = ThreadPoolExecutor(at_once)
        last.callback(workers.shutdown, cancel_futures=True)  # They end only when the model is closed.
        with progress("requests", len(lines), len(lines) - len(left)) as advance:
            answers = [workers.submit(line.result, partial(_answer, model, options)) for line in left]
            for result in _results(answers, in_order=journal is None):
                (journal.add if journal else show_json)(result | {"request": digests[result["line"]]})
                if "error" in result:
                    failures += 1
                    note(f"line {result['line']}: {result['error']}")
                advance(1)
    if journal:
        journal.tidy()
    if failures:
        raise InferError(f"{failures} of {len(lines)} requests failed. Mend those lines, and run it again.")


def _results(answers: Sequence[Future[Record]], *, in_order: bool) -> Iterator[Record]:
    from queue import Empty, SimpleQueue

    ended: SimpleQueue[Future[Record]] = SimpleQueue()
    for answer in answers:
        answer.add_done_callback(ended.put)
    for answer in answers:
        result = None
        while result is None:
            with suppress(Empty, TimeoutError):  # On Windows, Ctrl-C takes effect only between waits.
                result = (answer if in_order else ended.get(timeout=_WAIT_S)).result(_WAIT_S)
        yield result


def _digest(text: str) -> str:
    import hashlib

    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


@contextmanager
def _loaded(choice: ModelChoice, deployment: Deployment | None) -> Iterator[tuple[Answerer, int]]:
    """The model, and how many requests it runs at once."""
    if deployment:
        with choice.plugins.clusters["ray"].answerer(deployment, choice) as replicas:
            yield replicas
    else:
        with choice.load()[0] as model:
            yield model, model.settings.sequences


def _answer(model: Answerer, options: Mapping[str, Any], request: Record) -> Record:
    from infer.engine.options import Options
    from infer.text.reply import Chat

    prompt, messages = request.pop("prompt", None), request.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise UsageError('it needs either "prompt" or "messages".')
    if stray := request.keys() - {*Options.model_fields, *Chat.__dataclass_fields__}:
        raise unknown("option", min(stray), Options.model_fields)
    given = {**options, **request}
    return dataclasses.asdict(model.chat(messages, **given) if prompt is None else model.generate(prompt, **given))

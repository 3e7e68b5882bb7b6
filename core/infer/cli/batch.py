from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import nullcontext

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.flags import option_flags
from infer.cli.help import DeployableCommand
from infer.cli.journal import open_journal
from infer.cli.records import read_lines
from infer.deployment import Deployment
from infer.errors import UsageError


@click.command(cls=DeployableCommand)
@click.argument("source", metavar="[REQUESTS]", required=False)
@option_flags
@model_flags
@click.option("-f", "--file", metavar="FILE", help="The requests, if they are not the argument; - is stdin.")
@click.option("-o", "--output", metavar="FILE", help="Where results go. A run that was stopped goes on.")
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
    A line of an OpenAI batch file is answered in OpenAI's form.
    """
    from infer.cli.batch_run import BatchRun

    if (source and file) or not (source or file or not sys.stdin.isatty()):
        raise UsageError("give one JSON Lines file of requests, or pipe them in.")
    lines = read_lines(source or file or "-")
    if not lines:
        raise UsageError('there are no requests. Give a line for each, such as {"prompt": "Hello"}.')
    with nullcontext() if output is None or output == "-" else open_journal(output) as journal:
        BatchRun(lines, choice, options, deployment, journal).run()

"""The flags that put a model on a cluster."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from infer.cli.flags import Callback
from infer.cli.help import Flag
from infer.deployment import Deployment
from infer.errors import UsageError

MOST_REPLICAS = 1024


def deployment_flags(command: Callback) -> Callback:
    """Gives the command `deployment`, which is None without `--ray`."""

    @_flag("--ray", "ADDRESS", "Run on a Ray cluster: HOST:PORT, auto, or local to start one here.")
    @_flag("--replicas", "N", "Copies of the model, or so many for each backend, as in cuda=2,cpu=1. Default: 1.")
    @_flag("--stages", "N", "Processes that share the layers of each copy. Default: 1.", type=click.IntRange(1, 1024))
    @functools.wraps(command)
    def gather(*, ray: str | None, replicas: str | None, stages: int | None, **values: Any) -> None:
        if ray is None and not (replicas is None and stages is None):
            flag = "--stages" if replicas is None else "--replicas"
            raise UsageError(f"{flag} needs a cluster. Add --ray local, or --ray and the address of one.")
        backends = _backends_in("1" if replicas is None else replicas)
        command(deployment=None if ray is None else Deployment(ray, backends, stages or 1), **values)

    return gather


def _flag(name: str, metavar: str, about: str, **details: Any) -> Callable[[Callback], Callback]:
    return click.option(name, cls=Flag, section="Many machines", metavar=metavar, help=about, **details)


def _backends_in(text: str) -> tuple[str | None, ...]:
    parts = [re.fullmatch(r"\s*(?:([^\s=]+)=)?([1-9][0-9]{0,8})\s*", part) for part in text.split(",")]
    counts = [(part[1], int(part[2])) for part in parts if part]
    if len(counts) < len(parts) or sum(count for _, count in counts) > MOST_REPLICAS:
        advice = f"it should be a count from 1 to {MOST_REPLICAS}, or counts such as cuda=2,cpu=1"
        raise UsageError(f"--replicas cannot be {text!r:.200}: {advice}.")
    return tuple(backend for backend, count in counts for _ in range(count))

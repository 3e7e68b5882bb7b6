"""The actor that holds one copy of a model, or drives its stages."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any

import ray

from infer import Model
from infer.engine.batcher import Load
from infer.host import core_count
from infer.model.loading import load_with
from infer.model.pipeline import load_stages
from infer.plugins import Plugins
from infer_ray.faults import Carried, sending
from infer_ray.recipe import Recipe
from infer_ray.stages import ActorWorkers, this_process
from infer_server.local import warmed
from infer_server.mailbox import Mailbox
from infer_server.runner import LocalRun, LocalRunner
from infer_server.service import News, Process, Task

HEARTBEAT_S = 1

Letter = tuple[int, Sequence[News] | Carried]
"""A run's number, and its news or what ended it."""


@dataclass(frozen=True)
class Facts:
    context: int
    sequences: int
    backend: str
    threads: int
    processes: tuple[Process, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Report:
    letters: Sequence[Letter]
    load: Load
    healthy: bool


@ray.remote
class Replica:
    """A call costs far more than a token's news, so that of all its runs goes back together, in answer to `report`."""

    _runner: LocalRunner
    _mailbox: Mailbox[Letter]

    def __init__(self) -> None:
        self._runs: dict[int, tuple[LocalRun, AsyncExitStack]] = {}

    async def load(self, name: str, recipe: Recipe, stages: Sequence[Any]) -> Facts:
        logging.getLogger("infer").addHandler(said := BufferingHandler(1000))
        with sending():
            # Ray counts hardware threads, and two on one core are no faster than one.
            threads = recipe.settings.get("threads") or min(recipe.cpus, core_count())
            model = await asyncio.to_thread(_load, recipe, threads, stages)
        logging.getLogger("infer").removeHandler(said)
        self._runner, self._mailbox = LocalRunner(name, model), Mailbox()
        processes = await asyncio.gather(*(stage.process.remote() for stage in stages)) or [this_process()]
        warnings = tuple(record.getMessage() for record in said.buffer)
        return Facts(model.context, model.settings.sequences, model.backend, threads, tuple(processes), warnings)

    async def report(self) -> Report:
        letters: list[Letter] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_S):
                letters = await self._mailbox.take()
        status = self._runner.status()
        return Report(letters, status.load, status.healthy)

    async def prepare(self, number: int, tasks: Sequence[Task]) -> list[int]:
        """Gives the length of each prompt."""
        with sending():
            run = await (held := AsyncExitStack()).enter_async_context(self._runner.prepare(tasks))
        self._runs[number] = run, held
        return run.prompt_tokens

    async def start(self, number: int, with_deltas: bool) -> None:
        if number in self._runs:  # `drop` may have overtaken it.
            run, held = self._runs[number]
            held.callback(asyncio.create_task(self._relay(number, run, with_deltas)).cancel)

    async def drop(self, number: int, _prepared: object) -> None:
        """Ray holds this call back until `prepare` has given its argument."""
        await self._runs.pop(number)[1].aclose()

    async def ask(self, question: Callable[[LocalRunner], Awaitable[object]]) -> object:
        with sending():
            return await question(self._runner)

    async def _relay(self, number: int, run: LocalRun, with_deltas: bool) -> None:
        try:
            async for news in run.news(with_deltas=with_deltas):
                self._mailbox.put((number, news))
        except Exception as error:
            self._mailbox.put((number, Carried.of(error)))


def _load(recipe: Recipe, threads: int, stages: Sequence[Any]) -> Model:
    what = Plugins(), recipe.source, recipe.backend, recipe.arch, "default", {**recipe.settings, "threads": threads}
    return warmed(load_stages(*what, ActorWorkers(stages)) if stages else load_with(*what))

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
from infer.host import core_count
from infer.serving import Load, Plugins, load_stages, load_with
from infer_ray.errors import PackedError, packing_errors
from infer_ray.spec import ReplicaSpec
from infer_ray.stages import ActorWorkers, this_process
from infer_server.cluster_api import GenerationRequest, LocalGroup, LocalRunner, Output, OutputQueue, Process, warm_up

log = logging.getLogger("infer")

HEARTBEAT_S = 1

GroupOutputs = tuple[int, Sequence[Output] | PackedError]
"""The id of a group of generations, and either its new outputs or the error that ended it."""


@dataclass(frozen=True)
class ReplicaInfo:
    """What is known about a replica only once it has loaded."""

    context: int
    sequences: int
    backend: str
    threads: int
    processes: tuple[Process, ...]
    warnings: tuple[str, ...]
    """What it logged while it loaded. The command logs that again, for the user to see."""


@dataclass(frozen=True)
class PollResult:
    """A replica's outputs since it was last polled, with its load and health."""

    outputs: Sequence[GroupOutputs]
    load: Load
    healthy: bool


@ray.remote
class Replica:
    """A `LocalRunner` in an actor.

    A call through Ray costs far more than a token, so the outputs of all requests go back together, from `poll`.
    """

    _runner: LocalRunner
    _outputs: OutputQueue[GroupOutputs]

    def __init__(self) -> None:
        self._groups: dict[int, tuple[LocalGroup, AsyncExitStack]] = {}

    async def load(self, name: str, spec: ReplicaSpec, stages: Sequence[Any]) -> ReplicaInfo:
        logged = BufferingHandler(1000)
        log.addHandler(logged)
        with packing_errors():
            # Ray counts hardware threads, and two on one core are no faster than one.
            threads = spec.settings.get("threads") or min(spec.cpus, core_count())
            model = await asyncio.to_thread(_load, spec, threads, stages)
        log.removeHandler(logged)
        self._runner = LocalRunner(name, model)
        self._outputs = OutputQueue()
        processes = await asyncio.gather(*(stage.process.remote() for stage in stages)) or [this_process()]
        warnings = tuple(record.getMessage() for record in logged.buffer)
        return ReplicaInfo(model.context, model.settings.sequences, model.backend, threads, tuple(processes), warnings)

    async def poll(self) -> PollResult:
        """Wait for outputs, but no longer than a heartbeat."""
        outputs: list[GroupOutputs] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_S):
                outputs = await self._outputs.get_all()
        status = self._runner.status()
        return PollResult(outputs, status.load, status.healthy)

    async def prepare(self, group_id: int, requests: Sequence[GenerationRequest]) -> list[int]:
        """Check a group of generations, and return the length of each prompt."""
        cleanup = AsyncExitStack()
        with packing_errors():
            group = await cleanup.enter_async_context(self._runner.prepare(requests))
        self._groups[group_id] = group, cleanup
        return group.prompt_tokens

    async def start(self, group_id: int, with_deltas: bool) -> None:
        if group_id in self._groups:  # `drop` may have overtaken this call.
            group, cleanup = self._groups[group_id]
            collector = asyncio.create_task(self._collect(group_id, group, with_deltas))
            cleanup.callback(collector.cancel)

    async def drop(self, group_id: int, _prepared: object) -> None:
        """Stop a group. The unused argument is the result of `prepare`, so Ray runs this only after that."""
        _, cleanup = self._groups.pop(group_id)
        await cleanup.aclose()

    async def call(self, function: Callable[[LocalRunner], Awaitable[object]]) -> object:
        with packing_errors():
            return await function(self._runner)

    async def _collect(self, group_id: int, group: LocalGroup, with_deltas: bool) -> None:
        try:
            async for outputs in group.outputs(with_deltas=with_deltas):
                self._outputs.put((group_id, outputs))
        except Exception as error:
            self._outputs.put((group_id, PackedError.of(error)))


def _load(spec: ReplicaSpec, threads: int, stages: Sequence[Any]) -> Model:
    arguments = (Plugins(), spec.source, spec.backend, spec.arch, "default", {**spec.settings, "threads": threads})
    if stages:
        return warm_up(load_stages(*arguments, ActorWorkers(stages), spec.defaults))
    return warm_up(load_with(*arguments, spec.defaults))

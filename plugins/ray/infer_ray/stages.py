"""Pipeline stages as actors. What one gives goes straight to the next."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import ray

from infer.backend import DeviceLost
from infer.model.pipeline_stage import PipelineStage
from infer_ray.faults import Lost, receiving, sending
from infer_server.service import Process


@ray.remote(concurrency_groups={"probes": 1})
class StageActor:
    """One thread works, so each caller's calls run in their order. Another answers probes, also in a long step."""

    def __init__(self) -> None:
        self._stage = PipelineStage()

    def call(self, method: str, *arguments: Any) -> Any:
        with sending():
            return getattr(self._stage, method)(*arguments)

    @ray.method(concurrency_group="probes")  # type: ignore[untyped-decorator]
    def process(self) -> Process:
        return this_process()


class ActorWorkers:
    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors

    def __len__(self) -> int:
        return len(self._actors)

    def call(self, stage: int, method: str, *arguments: Any) -> Any:
        return self._actors[stage].call.remote(method, *arguments)

    def result(self, promise: Any) -> Any:
        try:
            with receiving():
                return ray.get(promise)
        except Lost as error:
            raise DeviceLost(f"a stage is lost: {error}") from None

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


def this_process() -> Process:
    return Process(ray.util.get_node_ip_address(), os.getpid())

"""Pipeline stages as actors. Each stage's output goes straight to the next, and not through the replica."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import ray

from infer.backend import DeviceLost
from infer.serving import PipelineStage
from infer_ray.errors import ReplicaLost, packing_errors, unpacking_errors
from infer_server.cluster_api import Process


@ray.remote(concurrency_groups={"probes": 1})
class StageActor:
    """A pipeline stage in an actor.

    One thread does its work, so each caller's calls run in order. Another answers probes, even during a long step.
    """

    def __init__(self) -> None:
        self._stage = PipelineStage()

    def call(self, method: str, *arguments: Any) -> Any:
        with packing_errors():
            return getattr(self._stage, method)(*arguments)

    @ray.method(concurrency_group="probes")  # type: ignore[untyped-decorator]
    def process(self) -> Process:
        return this_process()


class ActorWorkers:
    """Lets the core's pipeline call stages that are actors. A call returns an object reference at once."""

    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors

    def __len__(self) -> int:
        return len(self._actors)

    def call(self, stage: int, method: str, *arguments: Any) -> Any:
        return self._actors[stage].call.remote(method, *arguments)

    def result(self, object_ref: Any) -> Any:
        try:
            with unpacking_errors():
                return ray.get(object_ref)
        except ReplicaLost as error:
            raise DeviceLost(f"a stage is lost: {error}") from None

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


def this_process() -> Process:
    return Process(ray.util.get_node_ip_address(), os.getpid())

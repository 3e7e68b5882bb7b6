"""Keeps one replica of a pool running."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from infer import InferError
from infer_ray.client import ReplicaClient
from infer_ray.errors import ReplicaLost, unpacking_errors
from infer_ray.replica import Replica, ReplicaInfo
from infer_ray.resources import ClusterResources
from infer_ray.spec import ReplicaSpec
from infer_ray.stages import StageActor
from infer_server.cluster_api import ReplicaState, ReplicaStatus

log = logging.getLogger("infer")

_RESTART_DELAYS_S = (0, 2, 10)
"""The pause before each try at loading a lost replica again. After the last try, the replica has failed."""
_MAX_CONCURRENCY = 100_000
"""The server bounds the queue. If Ray did, `poll` could be stuck behind requests."""


class ReplicaSupervisor:
    """Starts the actors of one replica, and starts them again whenever they are lost. Its id outlives them."""

    def __init__(
        self,
        id: int,
        model_name: str,
        spec: ReplicaSpec,
        resources: ClusterResources,
        new_client: Callable[[Any, ReplicaInfo], ReplicaClient],
        on_state_change: Callable[[], None],
    ) -> None:
        self.id = id
        self.spec = spec
        self.requests = 0
        self.restarts = 0
        self.client: ReplicaClient | None = None
        """The client of the latest actor, which may be lost."""
        self.started: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        """It is done when the replica is first ready, or with the reason why it never will be."""
        self._model_name = model_name
        self._resources = resources
        self._new_client = new_client
        self._on_state_change = on_state_change
        self._state: ReplicaState = "waiting"
        self._error: str | None = None
        self._is_draining = False
        self._task = asyncio.create_task(self._supervise())
        self._task.add_done_callback(
            lambda _: self._set_started(InferError(f"{model_name} was unloaded before it was ready."))
        )

    @property
    def state(self) -> ReplicaState:
        if self._is_draining:
            return "draining"
        if self._state == "ready" and self.client and self.client.lost.done():
            return "waiting"
        return self._state

    def status(self) -> ReplicaStatus:
        client = self.client
        return ReplicaStatus(
            id=self.id,
            state=self.state,
            backend=client.info.backend if client else self.spec.backend,
            threads=client.info.threads if client else self.spec.cpus,
            processes=client.info.processes if client and not client.lost.done() else (),
            requests=self.requests,
            restarts=self.restarts,
            error=self._error,
        )

    async def stop(self, drain_timeout: float) -> None:
        """Take no more requests, give the present ones so many seconds, and end the actors."""
        self._is_draining = True
        self._on_state_change()
        try:
            if self.client and drain_timeout:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.client.idle.wait(), drain_timeout)
        finally:
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _supervise(self) -> None:
        try:
            await self._serve(self._resources.placement_timeout)
        except Exception as error:
            self._set_started(error)
            return
        while not self._is_draining and await self._restart():
            pass

    async def _restart(self) -> bool:
        """Load the replica again and serve. It returns True when that one is lost too, and False if it never loads."""
        for delay in _RESTART_DELAYS_S:
            await asyncio.sleep(delay)
            try:
                await self._serve(placement_timeout=None)
                return True
            except Exception as error:
                self._set_state("waiting", str(error))
        log.error(
            "replica %d of %s cannot be loaded again, and is given up: %s", self.id, self._model_name, self._error
        )
        self._set_state("failed", self._error)
        return False

    async def _serve(self, placement_timeout: float | None) -> None:
        """Load the replica, and return when it is lost. It raises if the replica never loads."""
        name = self._model_name
        async with self._actors(placement_timeout) as (replica, stages):
            self._set_state("loading", self._error)
            try:
                with unpacking_errors():
                    info = await replica.load.remote(name, self.spec, stages)
            except ReplicaLost as error:
                advice = "Check that it fits in memory, and that every node has this version of infer."
                raise InferError(f"a replica of {name} was lost while it loaded: {error}. {advice}") from error
            for warning in info.warnings:
                log.warning("replica %d of %s: %s", self.id, name, warning)
            self.client = self._new_client(replica, info)
            self._set_state("ready", self._error)
            self._set_started(None)

            reason = await self.client.watch(stages)
            sequel = "" if self._is_draining else " It will be loaded again."
            log.warning("replica %d of %s is lost: %s.%s", self.id, name, reason.rstrip("."), sequel)
            self.restarts += 1
            self._set_state("waiting", reason)

    @asynccontextmanager
    async def _actors(self, placement_timeout: float | None) -> AsyncIterator[tuple[Any, list[Any]]]:
        """A replica and its stages, in a placement group of their own. A replica that has stages only drives them."""
        spec = self.spec
        bundle = {"CPU": spec.cpus, "GPU": spec.gpus} if spec.gpus else {"CPU": spec.cpus}
        with ExitStack() as cleanup:
            group = ray.util.placement_group([bundle] * spec.stages, "SPREAD")
            cleanup.callback(ray.util.remove_placement_group, group)

            def start(actor_class: Any, bundle_index: int, **options: int) -> Any:
                strategy = PlacementGroupSchedulingStrategy(group, bundle_index)
                actor = actor_class.options(scheduling_strategy=strategy, **options).remote()
                cleanup.callback(ray.kill, actor)
                return actor

            try:
                async with asyncio.timeout(placement_timeout):
                    await group.ready()
            except TimeoutError:
                raise self._resources.shortage(self._model_name, spec) from None
            reserved = {"num_cpus": spec.cpus, "num_gpus": spec.gpus}
            if spec.stages == 1:
                yield start(Replica, 0, **reserved, max_concurrency=_MAX_CONCURRENCY), []
            else:
                stages = [start(StageActor, index, **reserved) for index in range(spec.stages)]
                yield start(Replica, spec.stages - 1, num_cpus=0, max_concurrency=_MAX_CONCURRENCY), stages

    def _set_state(self, state: ReplicaState, error: str | None) -> None:
        self._state = state
        self._error = error
        self._on_state_change()

    def _set_started(self, error: Exception | None) -> None:
        if not self.started.done():
            self.started.set_result(error)

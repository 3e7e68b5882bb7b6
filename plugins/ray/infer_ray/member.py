"""One place in a pool, which is filled again whenever its replica is lost."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from infer.errors import InferError
from infer_ray.faults import Lost, receiving
from infer_ray.link import Link
from infer_ray.recipe import Recipe
from infer_ray.replica import Facts, Replica
from infer_ray.site import Site
from infer_ray.stages import StageActor
from infer_server.service import ReplicaStatus, State

log = logging.getLogger("infer")

_PAUSES_S = (0, 2, 10)
"""Before each try at loading a lost replica again. After the last, it has failed."""
_MOST_CALLS = 100_000
"""The server bounds the queue. If Ray did, `report` could be stuck behind requests."""


class Member:
    def __init__(
        self,
        id: int,
        name: str,
        recipe: Recipe,
        site: Site,
        linked: Callable[[Any, Facts], Link],
        changed: Callable[[], None],
    ) -> None:
        self.id, self.recipe, self.requests, self.restarts = id, recipe, 0, 0
        self.link: Link | None = None
        """To its latest replica, which may be lost."""
        self._name, self._site, self._linked, self._changed = name, site, linked, changed
        self._state: State = "waiting"
        self._error: str | None = None
        self._is_leaving = False
        self.started: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        """It is done when the first replica is ready, or with the reason why it is not."""
        self._life = asyncio.create_task(self._live())
        self._life.add_done_callback(lambda _: self._settle(InferError(f"{name} was unloaded before it was ready.")))

    @property
    def state(self) -> State:
        if self._is_leaving:
            return "draining"
        return "waiting" if self._state == "ready" and self.link and self.link.loss.done() else self._state

    def status(self) -> ReplicaStatus:
        facts = self.link.facts if self.link else None
        backend, threads = (facts.backend, facts.threads) if facts else (self.recipe.backend, self.recipe.cpus)
        processes = self.link.facts.processes if self.link and not self.link.loss.done() else ()
        return ReplicaStatus(
            self.id, self.state, backend, threads, processes, self.requests, self.restarts, self._error
        )

    async def leave(self, patience: float) -> None:
        """It takes no more requests, and those that it has get so many seconds."""
        self._is_leaving = True
        self._changed()
        try:
            if self.link and patience:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.link.is_idle.wait(), patience)
        finally:
            self._life.cancel()
        await asyncio.wait([self._life])

    async def _live(self) -> None:
        try:
            await self._serve(self._site.patience)
        except Exception as error:
            return self._settle(error)
        while not self._is_leaving and await self._revive():
            pass

    async def _revive(self) -> bool:
        """True once a new replica has served, and is lost in its turn."""
        for pause in _PAUSES_S:
            await asyncio.sleep(pause)
            try:
                await self._serve(None)
                return True
            except Exception as error:
                self._become("waiting", str(error))
        log.error("replica %d of %s cannot be loaded again, and is given up: %s", self.id, self._name, self._error)
        self._become("failed", self._error)
        return False

    async def _serve(self, patience: float | None) -> None:
        """Returns when the replica is lost, and raises if it never loads."""
        async with self._actors(patience) as (replica, stages):
            self._become("loading", self._error)
            try:
                with receiving():
                    facts = await replica.load.remote(self._name, self.recipe, stages)
            except Lost as error:
                advice = "Check that it fits in memory, and that every node has this version of infer."
                raise InferError(f"a replica of {self._name} was lost while it loaded: {error}. {advice}") from error
            for warning in facts.warnings:
                log.warning("replica %d of %s: %s", self.id, self._name, warning)
            self.link = self._linked(replica, facts)
            self._become("ready", self._error)
            self._settle(None)
            reason = await self.link.watch(stages)
            sequel = "" if self._is_leaving else " It will be loaded again."
            log.warning("replica %d of %s is lost: %s.%s", self.id, self._name, reason.rstrip("."), sequel)
            self.restarts += 1
            self._become("waiting", reason)

    @asynccontextmanager
    async def _actors(self, patience: float | None) -> AsyncIterator[tuple[Any, list[Any]]]:
        """A replica and its stages, in a placement group of their own. A replica that has stages only drives them."""
        cpus, gpus, stages = self.recipe.cpus, self.recipe.gpus, self.recipe.stages
        with ExitStack() as held:
            group = ray.util.placement_group([{"CPU": cpus, **({"GPU": gpus} if gpus else {})}] * stages, "SPREAD")
            held.callback(ray.util.remove_placement_group, group)

            def start(kind: Any, bundle: int, **options: int) -> Any:
                place = PlacementGroupSchedulingStrategy(group, bundle)
                held.callback(ray.kill, actor := kind.options(scheduling_strategy=place, **options).remote())
                return actor

            try:
                async with asyncio.timeout(patience):
                    await group.ready()
            except TimeoutError:
                raise self._site.no_room(self._name, self.recipe) from None
            if stages == 1:
                yield start(Replica, 0, num_cpus=cpus, num_gpus=gpus, max_concurrency=_MOST_CALLS), []
            else:
                workers = [start(StageActor, bundle, num_cpus=cpus, num_gpus=gpus) for bundle in range(stages)]
                yield start(Replica, stages - 1, num_cpus=0, max_concurrency=_MOST_CALLS), workers

    def _become(self, state: State, error: str | None) -> None:
        self._state, self._error = state, error
        self._changed()

    def _settle(self, error: Exception | None) -> None:
        if not self.started.done():
            self.started.set_result(error)

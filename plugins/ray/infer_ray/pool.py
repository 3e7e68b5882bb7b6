"""The replicas of one model."""

from __future__ import annotations

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from infer.serving import Load
from infer_ray.client import ReplicaClient
from infer_ray.errors import ReplicaLost
from infer_ray.replica import ReplicaInfo
from infer_ray.resources import ClusterResources, ResourceShortage
from infer_ray.routing import Candidate, Router
from infer_ray.spec import ReplicaSpec
from infer_ray.supervisor import ReplicaSupervisor
from infer_server.cluster_api import LocalRunner

T = TypeVar("T")

_MAX_ATTEMPTS = 3
"""How many replicas may die under one request. The request may be what kills them."""
_OUTAGE_TIMEOUT_S = 60
"""How long a request waits while no replica is ready."""


class Pool:
    """Holds the replicas of one model, and sends each request to one of them. Only the event loop uses it."""

    def __init__(self, name: str, resources: ClusterResources) -> None:
        self.name = name
        self.replicas: list[ReplicaSupervisor] = []
        self._resources = resources
        self._router = Router()
        self._replica_ids = itertools.count(1)
        self._client_ids = itertools.count()
        self._clients: list[ReplicaClient] = []
        self._retired_counts = Counter[str]()
        """The counters of the replicas that have gone, so that the pool's own never fall."""
        self._state_changed = asyncio.Event()
        self._is_closed = False
        self._waiting_for_replica = 0

    @property
    def context(self) -> int:
        """The context length that fits on every replica that has ever been ready."""
        return min((replica.client.info.context for replica in self.replicas if replica.client), default=0)

    @property
    def sequences(self) -> int:
        """How many replies can run at once on the replicas that have ever been ready."""
        return sum(replica.client.info.sequences for replica in self.replicas if replica.client)

    @property
    def healthy(self) -> bool:
        """True while some replica is ready, and no stage is lost."""
        down = [replica for replica in self.replicas if replica.client and replica.state not in ("ready", "draining")]
        return bool(self._ready()) and not any(replica.spec.stages > 1 for replica in down)

    @property
    def load(self) -> Load:
        self._retire_lost_clients()
        total = self._retired_counts + Counter(waiting=self._waiting_for_replica)
        for client in self._clients:
            total.update(asdict(client.load))
        return Load(**{name: total[name] for name in Load.__dataclass_fields__})

    async def grow(self, specs: Sequence[ReplicaSpec]) -> None:
        """Add a replica for each spec. If any fails to start, none is added."""
        self._check_open()
        specs = sorted(specs, key=lambda spec: -spec.gpus)  # Others could take the CPUs beside a GPU.
        added = [
            ReplicaSupervisor(next(self._replica_ids), self.name, spec, self._resources, self._new_client, self._notify)
            for spec in specs
        ]
        self.replicas += added
        try:
            for started in asyncio.as_completed([replica.started for replica in added]):
                error = await started
                if error is None:
                    continue
                placed = sum(replica.state != "waiting" for replica in added)
                if isinstance(error, ResourceShortage) and placed:  # They hold what was free.
                    raise ResourceShortage(f"after {placed} of {len(added)} new replicas, {error}")
                raise error
        except BaseException:
            await self.shrink(added, drain_timeout=0)
            raise

    async def shrink(self, replicas: Sequence[ReplicaSupervisor], drain_timeout: float) -> None:
        await asyncio.gather(*(replica.stop(drain_timeout) for replica in replicas))
        self.replicas = [replica for replica in self.replicas if replica not in replicas]

    async def close(self) -> None:
        """Stop every replica. Whatever is still running or waiting fails."""
        self._is_closed = True
        await self.shrink(self.replicas, drain_timeout=0)

    async def with_failover(self, hashes: Sequence[bytes], work: Callable[[ReplicaClient], Awaitable[T]]) -> T:
        """Do the work on the best replica for a prompt's prefix hashes, and on another if that one is lost."""
        attempts = 0
        while True:
            client = await self._choose(hashes)
            attempts += 1
            try:
                return await work(client)
            except ReplicaLost as error:
                self.check_attempts(attempts, error)

    async def call(self, hashes: Sequence[bytes], function: Callable[[LocalRunner], Awaitable[T]]) -> T:
        """Run a function in the process of some replica, with its runner."""
        return await self.with_failover(hashes, lambda client: client.call(function))

    def check_attempts(self, attempts: int, error: ReplicaLost) -> None:
        if attempts >= _MAX_ATTEMPTS:
            message = f"{attempts} replicas of {self.name} were lost with this request on them: {error}."
            raise ReplicaLost(message) from None

    async def _choose(self, hashes: Sequence[bytes]) -> ReplicaClient:
        if not self._ready():
            await self._wait_for_replica()
        ready = {client.id: (replica, client) for replica, client in self._ready()}
        candidates = [Candidate(client.id, client.in_flight, client.info.sequences) for _, client in ready.values()]
        replica, client = ready[self._router.choose(hashes, candidates).id]
        replica.requests += 1
        return client

    async def _wait_for_replica(self) -> None:
        self._waiting_for_replica += 1
        try:
            async with asyncio.timeout(_OUTAGE_TIMEOUT_S):
                while not self._ready():
                    self._check_open()
                    if all(replica.state == "failed" for replica in self.replicas):
                        reason = self.replicas[-1].status().error
                        raise ReplicaLost(f"every replica of {self.name} has failed: {reason}")
                    await self._state_changed.wait()
        except TimeoutError:
            message = f"no replica of {self.name} has been ready for {_OUTAGE_TIMEOUT_S} s. Try again later."
            raise ReplicaLost(message) from None
        finally:
            self._waiting_for_replica -= 1

    def _check_open(self) -> None:
        if self._is_closed:
            raise ReplicaLost(f"{self.name} cannot answer: it is closed.")

    def _ready(self) -> list[tuple[ReplicaSupervisor, ReplicaClient]]:
        if self._is_closed:
            return []
        return [(replica, replica.client) for replica in self.replicas if replica.client and replica.state == "ready"]

    def _new_client(self, actor: Any, info: ReplicaInfo) -> ReplicaClient:
        self._retire_lost_clients()
        client = ReplicaClient(next(self._client_ids), actor, info)
        self._clients.append(client)
        return client

    def _retire_lost_clients(self) -> None:
        for client in [client for client in self._clients if client.lost.done()]:
            self._retired_counts.update(asdict(client.load) | {"running": 0, "waiting": 0})
            self._clients.remove(client)

    def _notify(self) -> None:
        self._state_changed.set()
        self._state_changed = asyncio.Event()

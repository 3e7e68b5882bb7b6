"""Changes to a pool while it serves."""

from __future__ import annotations

import asyncio

from infer.serving import ModelChoice
from infer_ray.pool import Pool
from infer_ray.resources import ClusterResources
from infer_ray.spec import ReplicaSpec
from infer_server.cluster_api import ApiError, LoadOverrides, with_overrides


class PoolScaler:
    """Carries out `/admin/models/scale` on one pool, one change at a time."""

    def __init__(
        self, pool: Pool, resources: ClusterResources, choice: ModelChoice, spec: ReplicaSpec, drain_timeout: float
    ) -> None:
        """`choice` and `spec` are those of the pool's first replica, which new ones are modelled on."""
        self._pool = pool
        self._resources = resources
        self._choice = choice
        self._spec = spec
        self._drain_timeout = drain_timeout
        self._lock = asyncio.Lock()

    async def resize(self, count: int) -> None:
        """Failed replicas are replaced. Of the rest, those that are not ready go first, and then the newest."""
        async with self._lock:
            failed = [replica for replica in self._pool.replicas if replica.state == "failed"]
            rest = [replica for replica in self._pool.replicas if replica not in failed]
            rest.sort(key=lambda replica: (replica.state != "ready", replica.id))
            await self._pool.grow([self._spec] * (count - len(rest)))
            await self._pool.shrink([*failed, *rest[count:]], self._drain_timeout)

    async def add(self, overrides: LoadOverrides) -> None:
        async with self._lock:
            choice = with_overrides(self._choice, overrides)
            cpus = None if self._spec.gpus else self._spec.cpus
            specs = await asyncio.to_thread(self._resources.replica_specs, [choice], keep_half_free=True, cpus=cpus)
            await self._pool.grow(specs)

    async def remove(self, id: int) -> None:
        async with self._lock:
            name = self._pool.name
            replicas = {replica.id: replica for replica in self._pool.replicas}
            if id not in replicas:
                raise ApiError(404, f"{name} has no replica {id}. Choose from: {', '.join(map(str, replicas))}.")
            if all(replica.state == "failed" for replica in replicas.values() if replica.id != id):
                raise ApiError(
                    409, f"replica {id} is the last of {name} that can serve. Add another first, or unload the model."
                )
            await self._pool.shrink([replicas[id]], self._drain_timeout)

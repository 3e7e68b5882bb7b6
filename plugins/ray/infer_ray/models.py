"""The server's models, each as a pool of replicas."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from infer import Tokenizer, load_tokenizer
from infer.serving import ModelChoice, NoTokenizer
from infer_ray.pool import Pool
from infer_ray.resources import ClusterResources
from infer_ray.runner import PooledRunner
from infer_ray.scaling import PoolScaler
from infer_ray.spec import ReplicaSpec
from infer_server.cluster_api import Config, LoadRequest, ModelRegistry


class PooledModels(ModelRegistry[PooledRunner]):
    """The registry of a server on Ray. Loading a model starts a pool, and unloading it stops that pool."""

    _loop: asyncio.AbstractEventLoop

    def __init__(self, resources: ClusterResources, defaults: ModelChoice, config: Config) -> None:
        super().__init__(defaults, config)
        self._resources = resources
        self._scalers: dict[str, PoolScaler] = {}

    def replicas(self, name: str) -> PoolScaler:
        return self._scalers[self.runner(name).name]

    def close(self) -> None:
        for runner in self.runners():
            asyncio.run_coroutine_threadsafe(runner.pool.close(), self._loop).result()

    async def open_runner(self, request: LoadRequest, choice: ModelChoice) -> None:
        self._loop = asyncio.get_running_loop()
        backends = self._resources.deployment.backends(choice)
        if request.replicas or request.overrides.backend:
            backends = [request.overrides.backend or backends[0]] * (request.replicas or len(backends))
        choices = [replace(choice, backend=backend) for backend in backends]
        can_grow = bool(self.config.model_dirs)
        specs = await asyncio.to_thread(self._resources.replica_specs, choices, keep_half_free=can_grow)
        pool = Pool(request.name, self._resources)
        await pool.grow(specs)
        try:
            tokenizer = await asyncio.to_thread(_tokenizer_of, specs[0])
        except BaseException:
            await pool.close()
            raise
        self._scalers[pool.name] = PoolScaler(pool, self._resources, choices[0], specs[0], self.config.drain_timeout)
        self.register(PooledRunner(pool, tokenizer, specs[0].defaults))

    async def close_runner(self, runner: PooledRunner) -> None:
        del self._scalers[runner.name]
        await runner.pool.close()


def _tokenizer_of(spec: ReplicaSpec) -> Tokenizer | NoTokenizer:
    """It lays out a chat as the replicas do, so that the server counts the same tokens."""
    try:
        tokenizer = load_tokenizer(spec.source, spec.settings.get("lora"))
    except NoTokenizer as error:  # It is raised later, to whatever needs a tokenizer.
        return error
    return tokenizer.with_defaults(spec.defaults, spec.settings.get("chat_template"))

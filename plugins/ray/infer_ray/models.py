"""The server's models, each as a pool of replicas."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from infer import Tokenizer, load_tokenizer
from infer.cli.choice import ModelChoice
from infer.errors import NoTokenizer
from infer_ray.pool import Pool
from infer_ray.runner import PooledRunner
from infer_ray.scaling import Scaling
from infer_ray.site import Site
from infer_server.config import Config
from infer_server.residents import Residents
from infer_server.service import Loading


class PooledModels(Residents[PooledRunner]):
    _loop: asyncio.AbstractEventLoop

    def __init__(self, site: Site, defaults: ModelChoice, config: Config) -> None:
        super().__init__(defaults, config)
        self._site, self._scalings = site, dict[str, Scaling]()

    def replicas(self, name: str) -> Scaling:
        return self._scalings[self._find(name).runner.name]

    def close(self) -> None:
        for runner in self._runners():
            asyncio.run_coroutine_threadsafe(runner.pool.close(), self._loop).result()

    async def _bring(self, loading: Loading, choice: ModelChoice) -> None:
        self._loop, pool, backends = (
            asyncio.get_running_loop(),
            Pool(loading.name, self._site),
            self._site.deployment.replica_backends,
        )
        if loading.replicas or loading.variant.backend:
            backends = (loading.variant.backend or backends[0],) * (loading.replicas or len(backends))
        choices = [replace(choice, backend=backend or choice.backend) for backend in backends]
        recipes = await asyncio.to_thread(self._site.recipes, choices, leaves_room=bool(self._config.model_dirs))
        await pool.grow(recipes)
        try:
            tokenizer = await asyncio.to_thread(_tokenizer_of, recipes[0].source)
        except BaseException:
            await pool.close()
            raise
        self._scalings[pool.name] = Scaling(pool, self._site, choices[0], recipes[0], self._config.drain_timeout)
        self._admit(PooledRunner(pool, tokenizer))

    async def _dismiss(self, runner: PooledRunner) -> None:
        del self._scalings[runner.name]
        await runner.pool.close()


def _tokenizer_of(source: str) -> Tokenizer | NoTokenizer:
    try:
        return load_tokenizer(source)
    except NoTokenizer as error:  # It is raised to whatever needs one.
        return error

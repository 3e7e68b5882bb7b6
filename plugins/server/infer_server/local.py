"""The models of this process."""

from __future__ import annotations

import asyncio
from typing import NoReturn, Self

from infer import Model
from infer.cli.choice import ModelChoice
from infer_server.problems import Problem
from infer_server.residents import Residents
from infer_server.runner import LocalRunner
from infer_server.service import Loading

_NO_REPLICAS = "this server runs its models itself, and has no replicas. Start it with --ray."


def ready(choice: ModelChoice) -> Model:
    return warmed(choice.load()[0])


def warmed(model: Model) -> Model:
    """Its first request waits for no compiler."""
    try:
        model.warm_up()
    except BaseException:
        model.close()
        raise
    return model


class LocalModels(Residents[LocalRunner]):
    def add(self, name: str, model: Model) -> None:
        self._admit(LocalRunner(name, model))

    def replicas(self, name: str) -> NoReturn:
        raise Problem(400, _NO_REPLICAS)

    def close(self) -> None:
        for runner in self._runners():
            runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _bring(self, loading: Loading, choice: ModelChoice) -> None:
        if loading.replicas is not None:
            raise Problem(400, _NO_REPLICAS, param="replicas")
        self.add(loading.name, await asyncio.to_thread(ready, choice))

    async def _dismiss(self, runner: LocalRunner) -> None:
        await asyncio.to_thread(runner.close)

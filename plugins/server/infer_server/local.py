"""Models that run in the server's own process."""

from __future__ import annotations

import asyncio
from typing import NoReturn, Self

from infer import Model
from infer.serving import ModelChoice
from infer_server.errors import ApiError
from infer_server.protocols import LoadRequest
from infer_server.registry import ModelRegistry
from infer_server.runner import LocalRunner

_NO_REPLICAS = "this server runs its models itself, and has no replicas. Start it with --ray."


def load_and_warm_up(choice: ModelChoice) -> Model:
    model, _ = choice.load()
    return warm_up(model)


def warm_up(model: Model) -> Model:
    """Compile a model's kernels, so that its first request waits for no compiler. If that fails, it is closed."""
    try:
        model.warm_up()
    except BaseException:
        model.close()
        raise
    return model


class LocalModels(ModelRegistry[LocalRunner]):
    """The registry of a server that has no cluster. Leaving its context closes all its models."""

    def add(self, name: str, model: Model) -> None:
        self.register(LocalRunner(name, model))

    def replicas(self, name: str) -> NoReturn:
        raise ApiError(400, _NO_REPLICAS)

    def close(self) -> None:
        for runner in self.runners():
            runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def open_runner(self, request: LoadRequest, choice: ModelChoice) -> None:
        if request.replicas is not None:
            raise ApiError(400, _NO_REPLICAS, param="replicas")
        self.add(request.name, await asyncio.to_thread(load_and_warm_up, choice))

    async def close_runner(self, runner: LocalRunner) -> None:
        await asyncio.to_thread(runner.close)

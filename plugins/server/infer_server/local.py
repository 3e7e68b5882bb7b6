"""Models that run in the server's own process."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, Self

from infer import Model
from infer.serving import ModelChoice
from infer_server.errors import ApiError
from infer_server.protocols import LoadRequest, ModelKind, Offer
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

    def describe(self, runner: LocalRunner) -> Offer:
        model = runner.model
        kind: ModelKind = "reranker" if model.reranks else "embedding" if model.embeds else "text"
        nbytes = sum(portion.weight_bytes for portion in model.placement)
        return replace(super().describe(runner), kind=kind, arch=model.arch, nbytes=nbytes)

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
        refuse_replicas(request)
        self.add(request.name, await asyncio.to_thread(load_and_warm_up, choice))

    async def open_adapter(self, request: LoadRequest, base: LocalRunner) -> None:
        assert request.path
        runner = await asyncio.to_thread(adapter_over, base, request.name, request.path)
        if not any(status.name == base.name for status in self.statuses()):
            await self.close_runner(runner)
            raise ApiError(409, f"{base.name!r} was unloaded while its adapter loaded. Load them again.")
        self.register(runner)

    async def close_runner(self, runner: LocalRunner) -> None:
        await asyncio.to_thread(runner.close)


def adapter_over(base: LocalRunner, name: str, adapter: str | Path) -> LocalRunner:
    return LocalRunner(name, warm_up(base.model.with_adapter(adapter)), base.name, base.hidden_path)


def refuse_replicas(request: LoadRequest) -> None:
    if request.replicas is not None:
        raise ApiError(400, _NO_REPLICAS, param="replicas")

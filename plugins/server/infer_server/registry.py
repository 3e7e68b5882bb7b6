"""Which models are loaded, and how many replies each has queued, wherever they run."""

from __future__ import annotations

import asyncio
import gc
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

from infer.serving import ModelChoice
from infer_server.config import Config
from infer_server.errors import ApiError, no_such_model
from infer_server.protocols import LoadOverrides, LoadRequest, ModelStatus, Runner


class ManagedRunner(Runner, Protocol):
    """A `Runner`, with what the registry needs to bound its queue and report on it."""

    @property
    def sequences(self) -> int:
        """How many replies can run at once."""

    def status(self) -> ModelStatus: ...


R = TypeVar("R", bound=ManagedRunner)


@dataclass
class _Entry(Generic[R]):
    """A loaded model, and how many replies its leases have reserved."""

    runner: R
    reserved: int = 0
    is_unloading: bool = False
    drained: asyncio.Event = field(default_factory=asyncio.Event)


class ModelRegistry(ABC, Generic[R]):
    """The bookkeeping of a `ModelManager`: names, leases and draining. A subclass says where the models run.

    Only the event loop changes it, so it needs no locks against threads.
    """

    def __init__(self, defaults: ModelChoice, config: Config) -> None:
        self.config = config
        self._defaults = defaults
        self._entries: dict[str, _Entry[R]] = {}
        self._load_lock = asyncio.Lock()  # Each model sizes itself by the memory that the others have left.

    def statuses(self) -> list[ModelStatus]:
        return [entry.runner.status() for entry in self._entries.values() if not entry.is_unloading]

    @asynccontextmanager
    async def lease(self, name: str, replies: int) -> AsyncIterator[R]:
        entry = self._find(name)
        capacity = entry.runner.sequences + self.config.max_queue
        if replies > capacity:
            raise ApiError(413, f"the request asks for {replies} replies, and the queue holds {capacity}. Split it up.")
        if entry.reserved + replies > capacity:
            raise ApiError(429, f"the queue of {name} is full. Try again shortly.", "rate_limit_exceeded")
        entry.reserved += replies
        try:
            yield entry.runner
        finally:
            entry.reserved -= replies
            if entry.is_unloading and not entry.reserved:
                entry.drained.set()

    async def load(self, request: LoadRequest) -> None:
        async with self._load_lock:
            if request.name in self._entries:
                raise ApiError(409, f"a model named {request.name!r} is loaded. Unload it, or choose another name.")
            await self.open_runner(request, self._choice_for(request))

    async def unload(self, name: str) -> None:
        entry = self._find(name)
        entry.is_unloading = True
        if entry.reserved:
            with suppress(TimeoutError):
                await asyncio.wait_for(entry.drained.wait(), self.config.drain_timeout)
        await self.close_runner(entry.runner)
        del self._entries[name], entry
        gc.collect()  # Mapped files and the tokenizer go only with the last reference.

    @abstractmethod
    async def open_runner(self, request: LoadRequest, choice: ModelChoice) -> None:
        """Load the model, and `register` its runner."""

    @abstractmethod
    async def close_runner(self, runner: R) -> None:
        """End the runner's requests, and free what it holds."""

    def register(self, runner: R) -> None:
        self._entries[runner.name] = _Entry(runner)

    def runner(self, name: str) -> R:
        return self._find(name).runner

    def runners(self) -> list[R]:
        """Every runner, also those that are draining. Any thread may call this."""
        return [entry.runner for entry in list(self._entries.values())]

    def _find(self, name: str) -> _Entry[R]:
        if name not in self._entries or self._entries[name].is_unloading:
            raise no_such_model(name, [status.name for status in self.statuses()])
        return self._entries[name]

    def _choice_for(self, request: LoadRequest) -> ModelChoice:
        """Another model inherits the command line's flags, except those that name files of the first model."""
        choice = self._defaults
        if request.path is not None:
            own = ("mmproj", "lora", "speculate")
            shared = {name: value for name, value in choice.settings.items() if name not in own}
            if choice.settings.get("speculate") in ("ngram", "off"):
                shared["speculate"] = choice.settings["speculate"]
            choice = replace(choice, model=str(request.path), arch=None, settings=shared)
        return with_overrides(choice, request.overrides)


def with_overrides(choice: ModelChoice, overrides: LoadOverrides) -> ModelChoice:
    return replace(
        choice,
        backend=overrides.backend or choice.backend,
        preset=overrides.preset or choice.preset,
        settings={**choice.settings, **overrides.settings},
    )

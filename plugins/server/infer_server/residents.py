"""Which models are loaded, and who is using each, wherever they run."""

from __future__ import annotations

import asyncio
import gc
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

from infer.cli.choice import ModelChoice
from infer_server.config import Config
from infer_server.problems import Problem, no_such_model
from infer_server.service import Loading, Runner, Status, Variant


class Held(Runner, Protocol):
    @property
    def sequences(self) -> int:
        """Most replies that run at once."""

    def status(self) -> Status: ...


R = TypeVar("R", bound=Held)


@dataclass
class _Resident(Generic[R]):
    runner: R
    taken: int = 0
    is_leaving: bool = False
    drained: asyncio.Event = field(default_factory=asyncio.Event)


class Residents(ABC, Generic[R]):
    """Only the event loop changes it, so it has no locks."""

    def __init__(self, defaults: ModelChoice, config: Config) -> None:
        self._defaults, self._config = defaults, config
        self._residents: dict[str, _Resident[R]] = {}
        self._one_load = asyncio.Lock()  # Each model sizes itself by what the others have left.

    def statuses(self) -> list[Status]:
        return [resident.runner.status() for resident in self._residents.values() if not resident.is_leaving]

    @asynccontextmanager
    async def lease(self, name: str, places: int) -> AsyncIterator[R]:
        resident = self._find(name)
        if places > (room := resident.runner.sequences + self._config.max_queue):
            raise Problem(413, f"the request asks for {places} replies, and the queue holds {room}. Split it up.")
        if resident.taken + places > room:
            raise Problem(429, f"the queue of {name} is full. Try again shortly.", "rate_limit_exceeded")
        resident.taken += places
        try:
            yield resident.runner
        finally:
            resident.taken -= places
            if resident.is_leaving and not resident.taken:
                resident.drained.set()

    async def load(self, loading: Loading) -> None:
        async with self._one_load:
            if loading.name in self._residents:
                raise Problem(409, f"a model named {loading.name!r} is loaded. Unload it, or choose another name.")
            await self._bring(loading, self._choice_for(loading))

    async def unload(self, name: str) -> None:
        resident = self._find(name)
        resident.is_leaving = True
        if resident.taken:
            with suppress(TimeoutError):
                await asyncio.wait_for(resident.drained.wait(), self._config.drain_timeout)
        await self._dismiss(resident.runner)
        del self._residents[name], resident
        gc.collect()  # Mapped files and the tokenizer go only with the last reference.

    @abstractmethod
    async def _bring(self, loading: Loading, choice: ModelChoice) -> None:
        """Load it, and `_admit` it."""

    @abstractmethod
    async def _dismiss(self, runner: R) -> None:
        """End its requests, and free what it holds."""

    def _admit(self, runner: R) -> None:
        self._residents[runner.name] = _Resident(runner)

    def _runners(self) -> list[R]:
        return [resident.runner for resident in list(self._residents.values())]

    def _find(self, name: str) -> _Resident[R]:
        if name not in self._residents or self._residents[name].is_leaving:
            raise no_such_model(name, [status.name for status in self.statuses()])
        return self._residents[name]

    def _choice_for(self, loading: Loading) -> ModelChoice:
        """The command line's, without what belongs to its own model."""
        defaults = self._defaults
        if loading.path is None:
            return varied(defaults, loading.variant)
        shared = {name: value for name, value in defaults.settings.items() if name not in ("mmproj", "speculate")}
        if defaults.settings.get("speculate") == "ngram":
            shared["speculate"] = "ngram"
        return varied(replace(defaults, model=str(loading.path), arch=None, settings=shared), loading.variant)


def varied(choice: ModelChoice, variant: Variant) -> ModelChoice:
    backend, preset = variant.backend or choice.backend, variant.preset or choice.preset
    return replace(choice, backend=backend, preset=preset, settings={**choice.settings, **variant.settings})

"""The models of this process: which are resident, and who is using each."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Self

from infer import Model
from infer.cli.choice import ModelChoice
from infer_server.config import Config
from infer_server.problems import Problem, no_such_model
from infer_server.runner import LocalRunner
from infer_server.service import Loading, Status


def ready(choice: ModelChoice) -> Model:
    """A model whose first request waits for no compiler."""
    model, _ = choice.load()
    try:
        model.warm_up()
    except BaseException:
        model.close()
        raise
    return model


@dataclass
class _Resident:
    runner: LocalRunner
    taken: int = 0
    is_leaving: bool = False
    drained: asyncio.Event = field(default_factory=asyncio.Event)


class LocalModels:
    """Only the event loop changes it, so it has no locks."""

    def __init__(self, defaults: ModelChoice, config: Config) -> None:
        self._defaults, self._config = defaults, config
        self._residents: dict[str, _Resident] = {}
        self._one_load = asyncio.Lock()  # Each model sizes its context by the memory that the others have left.

    def add(self, name: str, model: Model) -> None:
        self._residents[name] = _Resident(LocalRunner(name, model))

    def statuses(self) -> list[Status]:
        return [resident.runner.status() for resident in self._residents.values() if not resident.is_leaving]

    @asynccontextmanager
    async def lease(self, name: str, places: int) -> AsyncIterator[LocalRunner]:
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
            self.add(loading.name, await asyncio.to_thread(ready, self._choice_for(loading)))

    async def unload(self, name: str) -> None:
        resident = self._find(name)
        resident.is_leaving = True
        if resident.taken:
            with suppress(TimeoutError):
                await asyncio.wait_for(resident.drained.wait(), self._config.drain_timeout)
        await asyncio.to_thread(resident.runner.close)
        del self._residents[name], resident
        gc.collect()  # Mapped files and the tokenizer go only with the last reference.

    def close(self) -> None:
        for resident in list(self._residents.values()):
            resident.runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find(self, name: str) -> _Resident:
        if name not in self._residents or self._residents[name].is_leaving:
            raise no_such_model(name, [status.name for status in self.statuses()])
        return self._residents[name]

    def _choice_for(self, loading: Loading) -> ModelChoice:
        """The command line's, without what belongs to its own model."""
        defaults = self._defaults
        shared = {name: value for name, value in defaults.settings.items() if name not in ("mmproj", "speculate")}
        if defaults.settings.get("speculate") == "ngram":
            shared["speculate"] = "ngram"
        backend, preset = loading.backend or defaults.backend, loading.preset or defaults.preset
        settings = {**shared, **loading.settings}
        return replace(defaults, model=str(loading.path), backend=backend, arch=None, preset=preset, settings=settings)

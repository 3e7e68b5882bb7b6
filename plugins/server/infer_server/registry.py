"""Which models are loaded, and how many replies each has queued, wherever they run."""

from __future__ import annotations

import asyncio
import gc
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from infer.serving import LibraryModel, ModelChoice, adapter_at, find_among, release_free_memory
from infer_server.config import Config
from infer_server.errors import ApiError, no_such_model
from infer_server.protocols import LoadOverrides, LoadRequest, ModelKind, ModelStatus, Offer, Runner

if TYPE_CHECKING:
    from infer.serving import PullProgress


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
    offer: Offer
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
        self._choices: dict[str, ModelChoice] = {}
        self._load_lock = asyncio.Lock()  # Each model sizes itself by the memory that the others have left.

    async def offers(self) -> list[Offer]:
        return [entry.offer for entry in self._entries.values() if not entry.is_unloading]

    async def find(self, name: str | None) -> Offer:
        """A server whose one model cannot change answers to any name, as many clients have theirs built in."""
        offers = await self.offers()
        if name and (len(offers) != 1 or self.config.model_dirs):
            offer = offer_named(offers, name)
            if offer is None:
                raise no_such_model(name, [each.name for each in offers])
            return offer
        return sole_offer(offers)

    async def choice_for(self, name: str | None) -> ModelChoice:
        offer = await self.find(name)
        choice = self._choices.get(offer.base or offer.name, self._defaults)
        return with_context(choice, self.runner(offer.name).context)

    def statuses(self) -> list[ModelStatus]:
        return [entry.runner.status() for entry in self._entries.values() if not entry.is_unloading]

    @asynccontextmanager
    async def lease(
        self, name: str | None, replies: int, *, keep_alive: float | None = None, task: ModelKind | None = None
    ) -> AsyncIterator[R]:
        offer = await self.find(name)
        async with self.reserve(offer.name, replies) as runner:
            yield runner

    async def expire(self, name: str | None) -> None:
        await self.find(name)

    def pull(self, source: str) -> AsyncGenerator[PullProgress, None]:
        raise ApiError(403, "this server downloads nothing. Use `infer pull`, or serve the library with --allow-pull.")

    async def remove(self, name: str) -> None:
        raise ApiError(403, "this server deletes nothing. Use `infer rm`, or serve the library with --allow-delete.")

    @asynccontextmanager
    async def reserve(self, name: str, replies: int) -> AsyncIterator[R]:
        """Inside, the queue of a loaded model has space reserved for so many replies."""
        entry = self._find(name)
        check_queue(name, replies, entry.reserved, entry.runner.sequences + self.config.max_queue)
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
            # An adapter never finds its own base here, since that may lie outside the server's model folders.
            if request.path is not None and await asyncio.to_thread(self._is_adapter, request.path):
                await self.open_adapter(request, self._base_for(request))
            elif request.base is not None:
                raise ApiError(400, f"{request.name!r} is a whole model, not an adapter. Leave out base.", param="base")
            else:
                choice = self._defaults.for_another_model(str(request.path)) if request.path else self._defaults
                choice = with_overrides(choice, request.overrides)
                await self.open_runner(request, choice)
                self._choices[request.name] = choice

    async def unload(self, name: str) -> None:
        entry = self._find(name)
        check_has_no_adapters(name, [each.offer for each in self._entries.values()])
        entry.is_unloading = True
        if entry.reserved:
            with suppress(TimeoutError):
                await asyncio.wait_for(entry.drained.wait(), self.config.drain_timeout)
        try:
            await self.close_runner(entry.runner)
        finally:
            del self._entries[name], entry
            self._choices.pop(name, None)
        gc.collect()  # Mapped files and the tokenizer go only with the last reference.
        await asyncio.to_thread(release_free_memory)

    @abstractmethod
    async def open_runner(self, request: LoadRequest, choice: ModelChoice) -> None:
        """Load the model, and `register` its runner."""

    async def open_adapter(self, request: LoadRequest, base: R) -> None:
        """Load an adapter over the weights of a loaded model, and `register` its runner."""
        raise ApiError(400, "replicas do not share a base between adapters. Load the base with the setting lora.")

    @abstractmethod
    async def close_runner(self, runner: R) -> None:
        """End the runner's requests, and free what it holds."""

    def register(self, runner: R) -> None:
        self._entries[runner.name] = _Entry(runner, self.describe(runner))

    def describe(self, runner: R) -> Offer:
        """What clients are told of a model that is offered because it is loaded."""
        status = runner.status()
        return Offer(status.name, status.created, base=status.base)

    def runner(self, name: str) -> R:
        return self._find(name).runner

    def runners(self) -> list[R]:
        """Every runner, also those that are draining. Any thread may call this."""
        return [entry.runner for entry in list(self._entries.values())]

    def _find(self, name: str) -> _Entry[R]:
        if name not in self._entries or self._entries[name].is_unloading:
            raise no_such_model(name, [status.name for status in self.statuses()])
        return self._entries[name]

    def _is_adapter(self, path: Path) -> bool:
        return adapter_at(self._defaults.plugins, path, None) is not None

    def _base_for(self, request: LoadRequest) -> R:
        if request.overrides != LoadOverrides() or request.replicas:
            raise ApiError(400, "an adapter runs as its base does. Leave out backend, preset, settings and replicas.")
        statuses = {status.name: status for status in self.statuses()}
        bases = [name for name, status in statuses.items() if status.base is None]
        if request.base is None and len(bases) != 1:
            raise ApiError(400, f"{request.name!r} is an adapter. Give base, the name of a loaded model.", param="base")
        name = bases[0] if request.base is None else self._find(request.base).runner.name
        return self.runner(statuses[name].base or name)


def offer_named(offers: Iterable[Offer], name: str) -> Offer | None:
    """Names match as they do in the library: in any letter case, and with or without `:latest`."""
    by_name = {offer.name: offer for offer in offers}
    match = find_among((LibraryModel(each, source="", store="") for each in by_name), name)
    return by_name[match.name] if match else None


def sole_offer(offers: Sequence[Offer]) -> Offer:
    """The model for a request that names none."""
    if not offers:
        raise no_such_model("", [])
    if len(offers) > 1:
        names = ", ".join(offer.name for offer in offers)
        raise ApiError(400, f"model is missing. Choose from: {names}.", param="model")
    return offers[0]


def check_has_no_adapters(name: str, offers: Iterable[Offer]) -> None:
    """Refuse to unload a model that is the base of any of these offers."""
    adapters = [offer.name for offer in offers if offer.base == name]
    if adapters:
        raise ApiError(409, f"{name!r} is the base of the adapters {', '.join(adapters)}. Unload those first.")


def check_queue(name: str, replies: int, reserved: int, capacity: int) -> None:
    """Refuse a request whose replies do not fit in a model's queue beside those that are reserved."""
    if replies > capacity:
        raise ApiError(413, f"the request asks for {replies} replies, and the queue holds {capacity}. Split it up.")
    if reserved + replies > capacity:
        raise ApiError(429, f"the queue of {name} is full. Try again shortly.", "rate_limit_exceeded")


def with_context(choice: ModelChoice, context: int | None) -> ModelChoice:
    return replace(choice, settings={**choice.settings, "context": context}) if context else choice


def with_overrides(choice: ModelChoice, overrides: LoadOverrides) -> ModelChoice:
    return replace(
        choice,
        backend=overrides.backend or choice.backend,
        preset=overrides.preset or choice.preset,
        settings={**choice.settings, **overrides.settings},
    )

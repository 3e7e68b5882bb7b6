"""Models that load at their first request, and unload when they are idle or another needs their memory."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from infer.serving import ModelChoice, PullProgress, SharedMemory, format_bytes, note, resolve_settings
from infer_server.catalog import Catalog, FixedCatalog, LibraryCatalog, Recipe
from infer_server.config import Config
from infer_server.dispatcher import Dispatcher
from infer_server.errors import ApiError, no_such_model
from infer_server.local import LocalModels, refuse_replicas
from infer_server.planning import Plan, load_adapter, load_base, plan_for, plan_for_request
from infer_server.protocols import LoadRequest, ModelKind, ModelStatus, Offer
from infer_server.registry import check_has_no_adapters, check_queue, offer_named, sole_offer, with_context
from infer_server.request_log import is_stderr_full
from infer_server.runner import LocalRunner

T = TypeVar("T")

_LOAD_THREADS = 4
_KINDS = {"text": "a model that writes text", "embedding": "an embedding model", "reranker": "a reranker"}


class OnDemandModels(LocalModels):
    """The manager of a server that offers more models than it need hold, within one limit of memory.

    A `catalog` says what is offered, `planning` what each model takes, and the `dispatcher` when it is in memory.
    What the admin routes load counts against the same limit, and is pinned.
    """

    def __init__(self, defaults: ModelChoice, config: Config, sources: Mapping[str, str] | None = None) -> None:
        """It offers `sources` by their names, and checks each of them now. Without any, it offers the library."""
        limit = resolve_settings(defaults.plugins, defaults.preset, defaults.settings).memory_limit
        defaults = replace(defaults, settings={k: v for k, v in defaults.settings.items() if k != "memory_limit"})
        super().__init__(defaults, config)
        self._memory = SharedMemory(defaults.plugins, limit)
        self._library = None if sources else LibraryCatalog(defaults)
        self._catalog: Catalog = self._library or self._checked(FixedCatalog(defaults, sources or {}))
        self._dispatcher = Dispatcher[Plan](config.keep_alive, self._load_plan, self._unload_plan)
        self._threads = ThreadPoolExecutor(_LOAD_THREADS, "infer-load")  # The default ones stay free for requests.
        self._planning: list[tuple[Recipe, asyncio.Future[Plan]]] = []
        self._replies = Counter[str]()
        """By model, those of the requests that run or wait, for its load too."""
        self._pinned: dict[str, Offer] = {}
        """What the admin routes have loaded."""
        self._failed_adapters: dict[str, ApiError] = {}

    async def offers(self) -> list[Offer]:
        offers = [offer for offer in await self._catalog.offers() if offer.name not in self._pinned]
        return [*offers, *self._pinned.values()]

    async def find(self, name: str | None) -> Offer:
        return (await self._look_up(name))[0]

    async def choice_for(self, name: str | None) -> ModelChoice:
        offer, recipe = await self._look_up(name)
        if recipe is None:
            return await super().choice_for(offer.name)
        context = next((status.context for status in self.statuses() if status.name == offer.name), None)
        with suppress(ApiError):  # A model that does not fit can still be described.
            context = context or (await self._plan(recipe)).allowance.context
        return with_context(recipe.choice, context)

    def statuses(self) -> list[ModelStatus]:
        return list(map(self._with_residency, super().statuses()))

    @asynccontextmanager
    async def lease(
        self, name: str | None, replies: int, *, keep_alive: float | None = None, task: ModelKind | None = None
    ) -> AsyncIterator[LocalRunner]:
        offer, recipe = await self._look_up(name)
        if recipe is None:
            async with self.reserve(offer.name, replies) as runner:
                yield runner
            return
        _check_task(offer, task)
        plan = await self._plan(recipe)
        check_queue(offer.name, replies, self._replies[offer.name], plan.allowance.sequences + self.config.max_queue)
        self._replies[offer.name] += replies
        try:
            async with self._dispatcher.turn(plan, keep_alive), self._reserve_on_demand(offer, replies) as runner:
                yield runner
        finally:
            self._replies[offer.name] -= replies

    async def expire(self, name: str | None) -> None:
        offer = await self.find(name)
        resident = self._dispatcher.resident(offer.base or offer.name)
        if resident:
            is_idle = resident.is_idle
            self._dispatcher.retire(resident.need.name)
            if is_idle:
                await self._dispatcher.until_unloaded(resident.need.name)

    def pull(self, source: str) -> AsyncGenerator[PullProgress, None]:
        return self._library.pull(source) if self._library and self.config.allow_pull else super().pull(source)

    async def remove(self, name: str) -> None:
        if not (self._library and self.config.allow_delete):
            return await super().remove(name)
        name = await self._library.removable(name)
        self._dispatcher.retire(name)
        await self._dispatcher.until_unloaded(name)  # Windows deletes no file that is mapped.
        await self._library.remove(name)

    async def load(self, request: LoadRequest) -> None:
        if offer_named(await self._catalog.offers(), request.name):
            raise ApiError(409, f"a model named {request.name!r} is offered already. Choose another name.")
        await super().load(request)

    async def open_runner(self, request: LoadRequest, choice: ModelChoice) -> None:
        refuse_replicas(request)
        plan = await self._plan(Recipe(Offer(request.name, int(time.time()), source=choice.source()), choice))
        async with self._dispatcher.turn(plan):
            self._pin(request.name)

    async def open_adapter(self, request: LoadRequest, base: LocalRunner) -> None:
        resident = self._dispatcher.resident(base.name)
        assert resident
        async with self._dispatcher.turn(resident.need):
            await super().open_adapter(request, self.runner(base.name))
            self._pin(request.name)

    async def unload(self, name: str) -> None:
        """A model of the catalog stays on offer, and goes together with its base and its adapters."""
        offer = await self.find(name)
        base = offer.base or offer.name
        if offer.name not in self._pinned or not offer.base:
            check_has_no_adapters(base, self._pinned.values())
        if offer.name in self._pinned:
            del self._pinned[offer.name]
            await super().unload(offer.name)
            self._dispatcher.pin(base, any(base in (each.name, each.base) for each in self._pinned.values()))
            if offer.base:
                return
        self._dispatcher.retire(base)
        await self._dispatcher.until_unloaded(base)

    def close(self) -> None:
        self._dispatcher.close()
        super().close()

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._library:
            self._library.close()
        super().__exit__()

    def _checked(self, catalog: FixedCatalog) -> FixedCatalog:
        for recipe in catalog.recipes.values():
            plan_for(recipe, self._memory)
        return catalog

    async def _look_up(self, name: str | None) -> tuple[Offer, Recipe | None]:
        """What the admin routes have loaded needs no recipe."""
        name = name or sole_offer(await self.offers()).name
        pinned = offer_named(self._pinned.values(), name)
        if pinned:
            return pinned, None
        found = await self._catalog.find(name, lambda name: self._dispatcher.resident(name) is not None)
        if found is None:
            raise no_such_model(name, [offer.name for offer in await self.offers()])
        return found

    async def _plan(self, recipe: Recipe) -> Plan:
        """Requests share a plan while its model is in memory or waited for. Later, its files may have changed."""
        for plan in self._dispatcher.needs():
            if plan.recipe == recipe:
                return plan
        planning = next((future for each, future in self._planning if each == recipe), None)
        if planning is None:
            planning = self._on_thread(lambda: plan_for_request(recipe, self._memory))
            entry = recipe, planning
            self._planning.append(entry)
            planning.add_done_callback(lambda _: self._planning.remove(entry))
        return await asyncio.shield(planning)

    @asynccontextmanager
    async def _reserve_on_demand(self, offer: Offer, replies: int) -> AsyncIterator[LocalRunner]:
        """A model that has lost its device is unloaded, so that the next request loads it again."""
        if offer.name in self._failed_adapters:
            raise ApiError(*self._failed_adapters[offer.name].args)
        async with self.reserve(offer.name, replies) as runner:
            try:
                yield runner
            finally:
                if not runner.model.healthy:
                    self._dispatcher.retire(offer.base or offer.name)

    async def _load_plan(self, plan: Plan) -> None:
        """An adapter that fails is left out until its base is next loaded."""
        started = time.perf_counter()
        base = await self._on_thread(lambda: load_base(plan))
        self.register(base)
        for adapter in plan.recipe.adapters:
            self._failed_adapters.pop(adapter.name, None)
            try:
                self.register(await self._on_thread(partial(load_adapter, adapter, base)))
            except Exception as error:
                self._failed_adapters[adapter.name] = ApiError(*ApiError.of(error).args)
        _log(f"loaded {plan.name} in {time.perf_counter() - started:.1f} s, with {format_bytes(plan.nbytes)} set aside")

    async def _unload_plan(self, name: str) -> None:
        statuses = super().statuses()
        adapters = [status.name for status in statuses if status.base == name]
        bases = [status.name for status in statuses if status.name == name]  # An admin may have closed it already.
        for each in (*adapters, *bases):
            await super().unload(each)
        _log(f"unloaded {name}")

    def _pin(self, name: str) -> None:
        offer = self.describe(self.runner(name))
        self._pinned[name] = offer
        self._dispatcher.pin(offer.base or name, True)

    def _with_residency(self, status: ModelStatus) -> ModelStatus:
        resident = self._dispatcher.resident(status.base or status.name)
        assert resident
        now = time.monotonic()
        left = 0.0 if resident.is_retiring else resident.expiry(now) - now
        nbytes = 0 if status.base else resident.need.nbytes
        return replace(
            status,
            nbytes=nbytes + status.nbytes - status.gpu_bytes if status.gpu_bytes else nbytes,
            gpu_bytes=nbytes if status.gpu_bytes else 0,
            pinned=resident.is_pinned,
            expires=time.time() + left if left < math.inf else None,
        )

    def _on_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._threads.submit(work))


def _log(line: str) -> None:
    """A pipe that nobody reads must not stop the event loop."""
    if not is_stderr_full():
        note(line)


def _check_task(offer: Offer, task: ModelKind | None) -> None:
    """Some rerankers are language models, which also write text. The others say so once they are loaded."""
    if task not in (None, offer.kind) and (task, offer.kind) != ("text", "reranker"):
        assert task
        raise ApiError(400, f"{offer.name} is {_KINDS[offer.kind]}. Name {_KINDS[task]} here.", param="model")

"""What a server offers to load on demand: the library, or the models that its command line names."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from infer import InferError
from infer.serving import (
    Library,
    LibraryModel,
    ModelChoice,
    PullProgress,
    UnknownModel,
    adapter_at,
)
from infer_server.errors import ApiError, without_paths
from infer_server.output_queue import OutputQueue
from infer_server.protocols import Offer
from infer_server.registry import offer_named

T = TypeVar("T")

_RECENT_S = 1.0
"""For so long, requests for a loaded model do not look at the library's folders again."""
_LOOKUP_THREADS = 2
_PULL_THREADS = 3


@dataclass(frozen=True)
class Recipe:
    """How to load a model, with the adapters that share its weights. They come and go together."""

    offer: Offer
    choice: ModelChoice
    adapters: tuple[Offer, ...] = ()


class Catalog(Protocol):
    """The offers of a server, and how to load each."""

    async def offers(self) -> list[Offer]: ...

    async def find(self, name: str, is_loaded: Callable[[str], bool]) -> tuple[Offer, Recipe] | None:
        """An offer, and the recipe of the model or its base. What is said of a loaded model may be a moment old."""


class FixedCatalog:
    """The models of the command line."""

    def __init__(self, defaults: ModelChoice, sources: Mapping[str, str]) -> None:
        """`sources` has each model's source by its name. The first is that of `defaults`.

        An adapter goes over the latest whole model before it, or else over an earlier adapter with the same base.
        """
        self.recipes: dict[str, Recipe] = {}
        self._offers: dict[str, Offer] = {}
        library = Library(defaults.plugins)
        whole_model = None
        by_base: dict[str | None, str] = {}
        for number, (name, source) in enumerate(sources.items()):
            choice = (defaults.for_another_model(source) if number else defaults).resolved()
            if os.path.exists(choice.source()):  # Only an absolute path can be found in an error, and taken out.
                choice = replace(choice, model=os.path.abspath(choice.source()))
            adapter = adapter_at(choice.plugins, choice.source(), choice.arch)
            base = adapter and (whole_model or by_base.get(adapter.base))
            if adapter and base:
                self._add_adapter(name, str(adapter.path), self.recipes[base])
                continue
            path = os.path.abspath(choice.trace()[0].checkpoint.path)
            offer = _offer_of(library.describe(name, path))
            self._offers[name] = offer
            self.recipes[name] = Recipe(offer, choice)
            if adapter:
                by_base[adapter.base] = name
            else:
                whole_model = name

    async def offers(self) -> list[Offer]:
        return list(self._offers.values())

    async def find(self, name: str, is_loaded: Callable[[str], bool]) -> tuple[Offer, Recipe] | None:
        offer = offer_named(self._offers.values(), name)
        return (offer, self.recipes[offer.base or offer.name]) if offer else None

    def _add_adapter(self, name: str, path: str, base: Recipe) -> None:
        offer = replace(base.offer, name=name, base=base.offer.name, digest="", source=os.path.abspath(path))
        self._offers[name] = offer
        self.recipes[base.offer.name] = replace(base, adapters=(*base.adapters, offer))


class LibraryCatalog:
    """The models of the library, as its folders are at each request. They are read on threads of its own."""

    def __init__(self, defaults: ModelChoice) -> None:
        self._defaults = defaults
        self._library = Library(defaults.plugins)
        self._lookups = ThreadPoolExecutor(_LOOKUP_THREADS, "infer-library")
        self._pulls = ThreadPoolExecutor(_PULL_THREADS, "infer-pull")
        self._recent: dict[str, Recipe] = {}
        self._recent_since = 0.0
        self._recipes: dict[str, tuple[LibraryModel, Recipe]] = {}
        """Making one may trace the model, and logs its warnings. So it is kept until the model changes."""

    async def offers(self) -> list[Offer]:
        return list(map(_offer_of, await self._ask(self._library.models)))

    async def find(self, name: str, is_loaded: Callable[[str], bool]) -> tuple[Offer, Recipe] | None:
        if time.monotonic() > self._recent_since + _RECENT_S:
            self._recent.clear()
            self._recent_since = time.monotonic()
        recipe = self._recent.get(name)
        if recipe is None or not is_loaded(recipe.offer.name):
            recipe = await self._ask(lambda: self._recipe(name))
            if recipe is None:
                return None
            self._recent[name] = recipe
        return recipe.offer, recipe

    async def pull(self, source: str) -> AsyncGenerator[PullProgress, None]:
        """Of the reports that come in together, each file's latest is passed on."""
        reports = OutputQueue[PullProgress | None]()
        is_stopped = threading.Event()

        def report(progress: PullProgress) -> None:
            if is_stopped.is_set():
                raise InferError("the download was stopped.")
            reports.put(progress)

        download = self._pulls.submit(_publicly, lambda: self._library.pull(source, report))
        download.add_done_callback(lambda _: reports.put(None))
        try:
            batch: Sequence[PullProgress | None] = ()
            while None not in batch:
                batch = await reports.get_all()
                for progress in {each.file: each for each in batch if each}.values():
                    yield progress
            download.result()
        finally:
            is_stopped.set()
            download.cancel()
            self._recent.clear()

    async def removable(self, name: str) -> str:
        """The full name of the model that `remove` would delete. It need not be one that can run."""
        return (await self._ask(lambda: self._library.removable(name))).name

    async def remove(self, name: str) -> None:
        await self._ask(lambda: self._library.remove(name))
        self._recent.clear()

    def close(self) -> None:
        for threads in (self._lookups, self._pulls):
            threads.shutdown(wait=False, cancel_futures=True)

    def _recipe(self, name: str) -> Recipe | None:
        try:
            model = self._library.find(name)
        except UnknownModel:
            return None
        if model.problem:
            reason = without_paths(model.problem, model.source, model.name)
            raise ApiError(400, f"{model.name} cannot be loaded: {reason}", param="model")
        known = self._recipes.get(model.name)
        if known and known[0] == model:
            return known[1]
        recipe = Recipe(_offer_of(model), self._defaults.for_another_model(model.source).for_model(model))
        self._recipes[model.name] = model, recipe
        return recipe

    async def _ask(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._lookups.submit(_publicly, work))


def _publicly(work: Callable[[], T]) -> T:
    """Call the library, and word its errors for a client."""
    try:
        return work()
    except UnknownModel as error:
        raise ApiError(404, str(error), "model_not_found", "model") from None
    except InferError as error:
        raise ApiError(400, without_paths(str(error))) from None


def _offer_of(model: LibraryModel) -> Offer:
    return Offer(
        model.name,
        int(model.modified.timestamp()),
        model.kind,
        arch=model.arch,
        nbytes=model.nbytes,
        digest=model.digest,
        parameters=model.parameters,
        quantization=model.quantization,
        format=model.format,
        source=model.source,
    )

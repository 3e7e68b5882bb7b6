"""The replicas of one model: who is in the pool, and which of them takes a request."""

from __future__ import annotations

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from infer.engine.batcher import Load
from infer_ray.faults import Lost
from infer_ray.link import Link
from infer_ray.member import Member
from infer_ray.recipe import Recipe
from infer_ray.replica import Facts
from infer_ray.routing import Candidate, Router
from infer_ray.site import NoRoom, Site
from infer_server.runner import LocalRunner

T = TypeVar("T")

TRIES = 3
"""Replicas that one request may see die. It may be what kills them."""
_OUTAGE_S = 60
"""How long a request waits while no replica is ready."""


class Pool:
    """Only the event loop uses it."""

    def __init__(self, name: str, site: Site) -> None:
        self.name, self._site, self._router = name, site, Router()
        self.members: list[Member] = []
        self._member_ids, self._link_ids = itertools.count(1), itertools.count()
        self._links: list[Link] = []
        self._departed = Counter[str]()
        """What the replicas that have gone had counted."""
        self._changed, self._is_closed, self._stranded = asyncio.Event(), False, 0

    @property
    def facts(self) -> list[Facts]:
        """Of all the members that have ever been ready."""
        return [member.link.facts for member in self.members if member.link]

    @property
    def healthy(self) -> bool:
        """While some replica is ready, and no stage is lost."""
        down = [member for member in self.members if member.link and member.state not in ("ready", "draining")]
        return bool(self._ready()) and not any(member.recipe.stages > 1 for member in down)

    @property
    def load(self) -> Load:
        self._forget_the_lost()
        total = self._departed + Counter(waiting=self._stranded)
        for link in self._links:
            total.update(asdict(link.load))
        return Load(**{name: total[name] for name in Load.__dataclass_fields__})

    async def grow(self, recipes: Sequence[Recipe]) -> None:
        """By all of them, or by none."""
        self._check_open()
        recipes = sorted(recipes, key=lambda recipe: -recipe.gpus)  # Others could take the CPUs beside a GPU.
        new = [
            Member(next(self._member_ids), self.name, each, self._site, self._link, self._notify) for each in recipes
        ]
        self.members += new
        try:
            for started in asyncio.as_completed([member.started for member in new]):
                if error := await started:
                    if isinstance(error, NoRoom) and (placed := sum(each.state != "waiting" for each in new)):
                        raise NoRoom(f"after {placed} of {len(new)} new replicas, {error}")  # They hold what was free.
                    raise error
        except BaseException:
            await self.shrink(new, 0)
            raise

    async def shrink(self, members: Sequence[Member], patience: float) -> None:
        await asyncio.gather(*(member.leave(patience) for member in members))
        self.members = [member for member in self.members if member not in members]

    async def close(self) -> None:
        """Whatever is still running or waiting fails."""
        self._is_closed = True
        await self.shrink(self.members, 0)

    async def attempt(self, marks: Sequence[bytes], work: Callable[[Link], Awaitable[T]]) -> T:
        """On the best replica, and if that is lost meanwhile, on another."""
        tried = 0
        while True:
            link, tried = await self._choose(marks), tried + 1
            try:
                return await work(link)
            except Lost as error:
                self.check_tries(tried, error)

    async def ask(self, marks: Sequence[bytes], question: Callable[[LocalRunner], Awaitable[T]]) -> T:
        """The question is pickled, and put to a replica's runner."""
        return await self.attempt(marks, lambda link: link.ask(question))

    def check_tries(self, tried: int, error: Lost) -> None:
        if tried >= TRIES:
            raise Lost(f"{tried} replicas of {self.name} were lost with this request on them: {error}.") from None

    async def _choose(self, marks: Sequence[bytes]) -> Link:
        if not self._ready():
            await self._outlast_outage()
        ready = {link.id: (member, link) for member, link in self._ready()}
        candidates = [Candidate(link.id, link.queue, link.facts.sequences) for _, link in ready.values()]
        member, link = ready[self._router.choose(marks, candidates).id]
        member.requests += 1
        return link

    async def _outlast_outage(self) -> None:
        self._stranded += 1
        try:
            async with asyncio.timeout(_OUTAGE_S):
                while not self._ready():
                    self._check_open()
                    if all(member.state == "failed" for member in self.members):
                        raise Lost(f"every replica of {self.name} has failed: {self.members[-1].status().error}")
                    await self._changed.wait()
        except TimeoutError:
            raise Lost(f"no replica of {self.name} has been ready for {_OUTAGE_S} s. Try again later.") from None
        finally:
            self._stranded -= 1

    def _check_open(self) -> None:
        if self._is_closed:
            raise Lost(f"{self.name} cannot answer: it is closed.")

    def _ready(self) -> list[tuple[Member, Link]]:
        return [
            (each, each.link) for each in self.members if each.link and each.state == "ready" and not self._is_closed
        ]

    def _link(self, actor: Any, facts: Facts) -> Link:
        self._forget_the_lost()
        self._links.append(link := Link(next(self._link_ids), actor, facts))
        return link

    def _forget_the_lost(self) -> None:
        for link in [link for link in self._links if link.loss.done()]:
            self._departed.update(asdict(link.load) | {"running": 0, "waiting": 0})
            self._links.remove(link)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

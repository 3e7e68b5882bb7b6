"""Decides which models are in memory: which one loads, which ones make room, who waits, and when one expires.

This is pure policy. It is told what has happened and what time it is, and it answers with what to do.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar


class Need(Protocol):
    """One version of a model, and the memory that it takes. Two that are unequal cannot serve each other's requests."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def capacity(self) -> int:
        """The bytes that all the models on its device may take together."""


N = TypeVar("N", bound=Need)


@dataclass(eq=False)
class Ticket(Generic[N]):
    """One request for a model. It waits until it is granted, and then keeps the model busy until it leaves."""

    need: N
    keep_alive: float | None = None
    """If it is set, it replaces the model's own when the ticket is granted."""


class State(Enum):
    LOADING = auto()
    LOADED = auto()
    """The requests that shared the load have yet to be granted."""
    READY = auto()
    UNLOADING = auto()


@dataclass(eq=False)
class Resident(Generic[N]):
    """A model that holds memory, which it does from the start of its load to the end of its unload."""

    need: N
    keep_alive: float
    state: State = State.LOADING
    users: set[Ticket[N]] = field(default_factory=set)
    is_pinned: bool = False
    is_retiring: bool = False
    """Whether it takes no more requests, and is unloaded when the present ones have ended."""
    last_grant: float = math.inf
    """The number of its latest grant, among those of all models."""
    idle_since: float = 0.0

    @property
    def is_idle(self) -> bool:
        return self.state is State.READY and not self.users

    def expiry(self, now: float) -> float:
        """When it is unloaded if it gets no more work. A busy model's time starts now at the earliest."""
        return math.inf if self.is_pinned else (self.idle_since if self.is_idle else now) + self.keep_alive


@dataclass
class Decisions(Generic[N]):
    """What is to be done now. The policy must be told when each load and unload has ended."""

    granted: list[Ticket[N]] = field(default_factory=list)
    refused: list[Ticket[N]] = field(default_factory=list)
    """Their models would not fit even if all that is not pinned were unloaded."""
    loads: list[N] = field(default_factory=list)
    unloads: list[str] = field(default_factory=list)


class Residency(Generic[N]):
    """The models in memory, and the requests that wait for one, in their order of arrival.

    The oldest request that lacks room on a device chooses the models that will make way for it. Later requests for
    those, or for other room on that device, wait behind it. So no stream of requests can starve another.
    """

    def __init__(self, keep_alive: float) -> None:
        self._keep_alive = keep_alive
        self._grants = itertools.count()
        self.residents: dict[str, Resident[N]] = {}
        self.waiting: list[Ticket[N]] = []

    def request(self, ticket: Ticket[N]) -> None:
        self.waiting.append(ticket)

    def leave(self, ticket: Ticket[N], now: float) -> None:
        """A request has ended, or has given up waiting. A load that it began goes on."""
        resident = self.residents.get(ticket.need.name)
        if resident and ticket in resident.users:
            resident.users.remove(ticket)
            resident.idle_since = now
        elif ticket in self.waiting:
            self.waiting.remove(ticket)

    def loaded(self, name: str) -> None:
        self.residents[name].state = State.LOADED

    def failed(self, name: str) -> list[Ticket[N]]:
        """A load has failed. Returns the requests that shared it, which wait no longer."""
        need = self.residents.pop(name).need
        shared = [ticket for ticket in self.waiting if ticket.need == need]
        self.waiting = [ticket for ticket in self.waiting if ticket.need != need]
        return shared

    def unloaded(self, name: str) -> None:
        del self.residents[name]

    def pin(self, name: str, is_pinned: bool) -> None:
        """A pinned model never expires, and makes room for no other."""
        resident = self.residents[name]
        resident.is_pinned = is_pinned
        if is_pinned:
            resident.is_retiring = False

    def retire(self, name: str) -> None:
        """Unload a model when its present requests have ended, unless it is pinned. Later ones load it again."""
        resident = self.residents.get(name)
        if resident and not resident.is_pinned:
            resident.is_retiring = True

    def next_expiry(self, now: float) -> float:
        """When to call `decide` again if nothing happens before."""
        return min((each.expiry(now) for each in self.residents.values() if each.is_idle), default=math.inf)

    def decide(self, now: float) -> Decisions[N]:
        decisions = Decisions[N]()
        self._grant_new_models(now, decisions)
        self._serve_queue(decisions)
        for name, resident in self.residents.items():
            if resident.is_idle and (resident.is_retiring or resident.expiry(now) <= now):
                resident.state = State.UNLOADING
                decisions.unloads.append(name)
        return decisions

    def _grant_new_models(self, now: float, decisions: Decisions[N]) -> None:
        """A model serves all who have waited for it before it can be asked to make room."""
        for resident in self.residents.values():
            if resident.state is State.LOADED:
                resident.state = State.READY
                resident.idle_since = now
                for ticket in [each for each in self.waiting if each.need == resident.need]:
                    self._grant(ticket, resident, decisions)

    def _serve_queue(self, decisions: Decisions[N]) -> None:
        making_way: dict[str, list[Resident[N]]] = {}  # By device, once a request lacks room there.
        lacking_room = set[str]()  # No other version of these may load first, even on another device.
        for ticket in list(self.waiting):
            need = ticket.need
            resident = self.residents.get(need.name)
            if resident:
                if resident.need != need:
                    self.retire(need.name)
                is_leaving = resident.is_retiring or resident in making_way.get(resident.need.device, ())
                if resident.state is State.READY and not is_leaving:
                    self._grant(ticket, resident, decisions)
                continue
            others = [each for each in self.residents.values() if each.need.device == need.device]
            if need.nbytes + _bytes([each for each in others if each.is_pinned]) > need.capacity:
                self.waiting.remove(ticket)
                decisions.refused.append(ticket)
            elif need.device in making_way or need.name in lacking_room:
                lacking_room.add(need.name)
            elif need.nbytes + _bytes(others) <= need.capacity:
                self.residents[need.name] = Resident(need, self._keep_alive)
                decisions.loads.append(need)
            else:
                lacking_room.add(need.name)
                victims = _victims(need, others)
                making_way[need.device] = victims
                if all(each.is_idle for each in victims):  # Until then, the request may yet hang up.
                    for victim in victims:
                        victim.is_retiring = True

    def _grant(self, ticket: Ticket[N], resident: Resident[N], decisions: Decisions[N]) -> None:
        self.waiting.remove(ticket)
        resident.users.add(ticket)
        resident.last_grant = next(self._grants)
        if ticket.keep_alive is not None:
            resident.keep_alive = ticket.keep_alive
        decisions.granted.append(ticket)


def _victims(need: Need, others: list[Resident[N]]) -> list[Resident[N]]:
    """The models that must go to make room: idle ones if they will do, and the least recently used first."""
    staying = [each for each in others if each.state is not State.UNLOADING]
    lack = need.nbytes + _bytes(staying) - need.capacity
    evictable = [each for each in staying if not each.is_pinned]
    idle = [each for each in evictable if each.is_idle]
    if _bytes(idle) >= lack:
        return _first_with(lack, sorted(idle, key=lambda each: (not each.is_retiring, each.idle_since)))
    # These get no more grants, so they stay first in this order until they are idle.
    victims = _first_with(lack, sorted(evictable, key=lambda each: each.last_grant))
    for victim in victims[::-1]:  # One that need not go keeps answering.
        if _bytes(victims) - victim.need.nbytes >= lack:
            victims.remove(victim)
    return victims


def _first_with(nbytes: int, residents: list[Resident[N]]) -> list[Resident[N]]:
    """As few as possible from the start of a list that together have so many bytes."""
    return next(residents[:count] for count in range(len(residents) + 1) if _bytes(residents[:count]) >= nbytes)


def _bytes(residents: list[Resident[N]]) -> int:
    return sum(each.need.nbytes for each in residents)

"""The policy that decides which models are in memory, without any model."""

import math
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infer_server.keep_alive import parse_keep_alive
from infer_server.residency import Residency, Ticket

CAPACITY, KEEP_ALIVE = 10, 300


@dataclass(frozen=True)
class Need:
    name: str
    nbytes: int
    device: str = "gpu"
    capacity: int = CAPACITY


class World:
    """Does as the policy says, keeps its own books, and checks every decision against them."""

    def __init__(self):
        self.policy = Residency(KEEP_ALIVE)
        self.now = 0
        self.loading, self.ready, self.unloading = {}, {}, {}
        self.waiting, self.running, self.refused = [], [], []
        self.pinned = set()
        self.loads = []

    def request(self, need, keep_alive=None):
        ticket = Ticket(need, keep_alive)
        self.waiting.append(ticket)
        self.policy.request(ticket)
        self.decide()
        return ticket

    def leave(self, ticket):
        (self.running if ticket in self.running else self.waiting).remove(ticket)
        self.policy.leave(ticket, self.now)
        self.decide()

    def end_load(self, name, fails=False):
        need = self.loading.pop(name)
        if fails:
            assert self.policy.failed(name) == [each for each in self.waiting if each.need == need]
            self.waiting = [each for each in self.waiting if each.need != need]
        else:
            self.ready[name] = need
            self.policy.loaded(name)
        self.decide()
        assert need not in [each.need for each in self.waiting], "all who shared the load are answered"

    def end_unload(self, name):
        del self.unloading[name]
        self.policy.unloaded(name)
        self.decide()

    def pin(self, name):
        self.pinned.add(name)
        self.policy.pin(name, True)
        self.decide()

    def wait(self, seconds):
        self.now += seconds
        self.decide()

    def settle(self):
        while self.loading or self.unloading:
            self.end_unload(next(iter(self.unloading))) if self.unloading else self.end_load(next(iter(self.loading)))

    def use(self, need, keep_alive=None):
        ticket = self.request(need, keep_alive)
        self.settle()
        self.wait(1)
        self.leave(ticket)

    def decide(self):
        decisions = self.policy.decide(self.now)
        for ticket in decisions.granted:
            assert self.ready[ticket.need.name] == ticket.need or ticket.need.name in self.pinned
            self.waiting.remove(ticket)
            self.running.append(ticket)
        for ticket in decisions.refused:
            pinned = [self.ready[name] for name in self.pinned if self.ready[name].device == ticket.need.device]
            assert ticket.need.nbytes + sum(each.nbytes for each in pinned) > CAPACITY
            self.waiting.remove(ticket)
            self.refused.append(ticket)
        for name in decisions.unloads:
            assert name not in self.pinned and name not in [each.need.name for each in self.running]
            self.unloading[name] = self.ready.pop(name)
        for need in decisions.loads:
            assert need.name not in self.loading | self.ready | self.unloading
            assert need in [each.need for each in self.waiting]
            self.loading[need.name] = need
            self.loads.append(need.name)
        held = (self.loading | self.ready | self.unloading).values()
        for device in ("gpu", "cpu"):
            assert sum(each.nbytes for each in held if each.device == device) <= CAPACITY
        assert not self.waiting or self.running or self.loading or self.unloading, "somebody waits for nothing"
        assert self.policy.next_expiry(self.now) > self.now


A, B, C, SMALL, LARGE = Need("a", 4), Need("b", 4), Need("c", 4), Need("small", 1), Need("large", 9)
NEEDS = [A, B, C, SMALL, LARGE, Need("a", 6), Need("huge", 11), Need("elsewhere", 8, "cpu"), Need("b", 5, "cpu")]
ACTIONS = ["request"] * 5 + ["leave"] * 3 + ["load"] * 3 + ["unload"] * 2 + ["hang up", "fail", "wait", "retire", "pin"]


def act(world, action, number):
    def pick(items):
        return list(items)[number % len(items)]

    if action == "request":
        world.request(pick(NEEDS), pick([None, None, 0, 10, math.inf]))
    elif action == "leave" and world.running:
        world.leave(pick(world.running))
    elif action == "hang up" and world.waiting:
        world.leave(pick(world.waiting))
    elif action in ("load", "fail") and world.loading:
        world.end_load(pick(world.loading), fails=action == "fail")
    elif action == "unload" and world.unloading:
        world.end_unload(pick(world.unloading))
    elif action == "wait":
        world.wait(number * 10)
    elif action == "retire":
        world.policy.retire(pick(NEEDS).name)
        world.decide()
    elif action == "pin" and world.ready and number < 10:
        world.pin(pick(world.ready))


@given(st.randoms(use_true_random=True))
@settings(max_examples=60, deadline=None)
def test_memory_is_never_overdrawn_and_no_stream_of_requests_starves_another(random):
    world = World()
    for _ in range(random.randrange(80)):
        act(world, random.choice(ACTIONS), random.randrange(45))
    earlier = set(world.waiting)
    for _ in range(20 * (len(earlier) + len(world.running))):  # Each model is asked again before a request ends.
        if not earlier & set(world.waiting):
            break
        for need in list(world.ready.values()):
            world.request(need)
        for ticket in world.running[: max(len(world.running) // 2, 1)]:
            world.leave(ticket)
        world.settle()
    assert not earlier & set(world.waiting)


def test_the_least_recently_used_idle_models_make_room():
    world = World()
    for need in (A, B, SMALL, A, C):
        world.use(need)
    assert set(world.ready) == {"a", "small", "c"}
    world.request(A)
    world.use(SMALL)
    world.use(C)
    world.use(B)
    assert set(world.ready) == {"a", "b"} and world.loads == ["a", "b", "small", "c", "b"]


def test_a_model_that_could_never_fit_evicts_nobody():
    world = World()
    world.use(A)
    world.use(B)
    world.pin("a")
    tickets = [world.request(Need("huge", 11)), world.request(LARGE)]
    assert world.refused == tickets and set(world.ready) == {"a", "b"}


def test_a_request_that_lacks_room_holds_back_only_the_models_that_must_go():
    world = World()
    world.use(SMALL)
    first, _ = world.request(A), world.request(B)
    world.settle()
    waiter, later, *others = (world.request(need) for need in (C, A, B, SMALL))
    assert world.waiting == [waiter, later] and set(others) <= set(world.running)
    world.leave(first)
    world.settle()
    assert waiter in world.running and later not in world.running


def test_one_who_hangs_up_while_waiting_for_room_costs_no_model_its_place():
    world = World()
    world.use(A)
    world.request(B)
    world.settle()
    waiter, later = world.request(LARGE), world.request(A)
    world.leave(waiter)
    assert later in world.running and world.loads == ["a", "b"]


@pytest.mark.parametrize(("keep_alive", "expiry"), [(None, 302), (20, 22), (math.inf, math.inf)])
def test_idle_time_counts_from_the_last_request_and_a_keep_alive_lasts(keep_alive, expiry):
    world = World()
    world.use(A, keep_alive)
    world.use(A)
    assert world.policy.next_expiry(world.now) == expiry
    world.wait(min(expiry, 10**6) - world.now - 1)
    assert "a" in world.ready
    world.wait(1)
    assert ("a" in world.ready) == (expiry == math.inf)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(0, 0), ("0", 0), (2.5, 2.5), ("3600", 3600), ("1h30m", 5400), ("1.5m", 90), ("250ms", 0.25), ("-0s", 0)]
    + [(for_ever, math.inf) for for_ever in (-1, "-1", "-1m", 10**400, "9999999h")],
)
def test_keep_alive_is_read_as_ollama_reads_it(given, seconds):
    assert parse_keep_alive(given) == seconds


@pytest.mark.parametrize("given", ["", "soon", "5 m", "1d", "m", "5m3", "nan", True, [], "1s" * 100])
def test_any_other_keep_alive_is_refused(given):
    with pytest.raises(ValueError, match="such as 30s"):
        parse_keep_alive(given)

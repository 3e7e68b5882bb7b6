"""The planner and the cache of experts, on make-believe devices."""

from hypothesis import given, settings
from hypothesis import strategies as st

from infer.compiler.device_map import Placement
from infer.placement.planner import PlacementRequest, Tiers, plan
from infer.runtime.uploads import ExpertLru

EXPERTS, SLOTS = 8, 30


def used(sizes, mixtures, placement, device):
    """Each expert takes 1."""
    total = SLOTS * any(placement.tiers[tier] == device for tier in placement.streamed)
    for tier in (tier for tier, owner in enumerate(placement.tiers) if owner == device):
        total += 0 if tier in placement.streamed else sizes[tier]
        total += (placement.cached_experts or EXPERTS) * (tier in mixtures - placement.host_experts)
    return total


@settings(deadline=None, max_examples=300, derandomize=True)
@given(
    sizes=st.lists(st.integers(1, 15), min_size=2, max_size=12),
    joined=st.sets(st.integers(1, 11), max_size=3),
    mixtures=st.sets(st.integers(0, 10)),
    rooms=st.lists(st.integers(0, 200), min_size=1, max_size=3),
    offload=st.sampled_from(["cpu", "stream", "off"]),
)
def test_a_plan_fits_if_any_does_and_wastes_no_room(sizes, joined, mixtures, rooms, offload):
    span, host = range(len(sizes)), len(rooms)
    cuts, mixtures = [n for n in span[1:] if n not in joined] + [len(sizes)], frozenset(mixtures & set(span[:-1]))
    tiers = Tiers(sizes, cuts, mixtures, EXPERTS, 2)
    shares = list(enumerate(tiers.apportion(span, rooms)))

    def fits(placement, device):
        return device == host or used(sizes, mixtures, placement, device) <= rooms[device]

    found = plan(tiers, PlacementRequest(span, shares, host=host, offload=offload), fits)
    works = all(fits(found, device) for device in found.devices)
    assert list(found.tiers) == sorted(found.tiers) and len(found.tiers) == len(sizes) and found.tiers[0] == 0
    assert all(tier in cuts for tier in span[1:] if found.tiers[tier] != found.tiers[tier - 1])
    assert offload == "stream" or not (found.streamed or found.cached_experts)
    assert offload == "cpu" or not (found.host_experts or host in found.tiers)
    if fits(Placement((0,) * len(sizes)), 0):
        assert works and found.host is None
    if offload == "cpu":
        assert works == (sum(sizes[: cuts[0]]) <= rooms[0])
        if works and len(rooms) == 1 and host in found.tiers:
            assert sum(sizes[: min(cut for cut in cuts if cut > found.tiers.count(0))]) > rooms[0]
        elif works and len(rooms) == 1 and found.host_experts:
            assert used(sizes, mixtures, found, 0) + EXPERTS > rooms[0]
    if offload == "stream" and min(rooms) >= SLOTS + len(mixtures):
        assert works


def test_tiers_are_dealt_in_proportion_and_nobody_goes_without():
    tiers = Tiers([10] * 8 + [40], range(1, 10))
    assert tiers.apportion(range(9), [1, 1]) == [6, 3]
    assert tiers.apportion(range(9), [1, 3]) == [3, 6]
    assert tiers.apportion(range(9), [1000, 1, 1]) == [7, 1, 1]


@settings(deadline=None, derandomize=True)
@given(slots=st.integers(1, 5), steps=st.lists(st.sets(st.integers(0, 7), min_size=1)))
def test_every_wanted_expert_is_in_its_slot_once(slots, steps):
    lru, held = ExpertLru(slots), {}
    for wanted in steps:
        hits, present, served = lru.hits, wanted & set(held.values()), []
        for lodged in lru.passes(wanted, lambda expert, slot: held.update({slot: expert})):
            assert all(held[slot] == expert and slot < slots for expert, slot in lodged.items())
            served += lodged
        assert sorted(served) == sorted(wanted) and lru.hits - hits == len(present)
    assert lru.hits + lru.misses == sum(map(len, steps))


def test_the_least_recently_used_expert_gives_way():
    lru, loads = ExpertLru(2), []
    for expert in (1, 2, 1, 3, 1, 2):
        list(lru.passes([expert], lambda *load: loads.append(load)))
    assert loads == [(1, 0), (2, 1), (3, 1), (2, 1)]

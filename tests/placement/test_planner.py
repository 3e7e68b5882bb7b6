"""The planner and the cache of experts, on make-believe devices."""

from hypothesis import given, settings
from hypothesis import strategies as st

from infer.compiler.device_map import Placement
from infer.placement.planner import LayerStats, PlacementRequest, plan
from infer.runtime.expert_cache import ExpertLru

EXPERTS, SLOTS = 8, 30


def used(sizes, moe_layers, placement, device):
    """Each expert takes 1."""
    total = SLOTS * any(placement.layer_devices[layer] == device for layer in placement.streamed)
    for layer in (layer for layer, owner in enumerate(placement.layer_devices) if owner == device):
        total += 0 if layer in placement.streamed else sizes[layer]
        total += (placement.cached_experts or EXPERTS) * (layer in moe_layers - placement.host_experts)
    return total


@settings(deadline=None, max_examples=300, derandomize=True)
@given(
    sizes=st.lists(st.integers(1, 15), min_size=2, max_size=12),
    joined=st.sets(st.integers(1, 11), max_size=3),
    moe_layers=st.sets(st.integers(0, 10)),
    memories=st.lists(st.integers(0, 200), min_size=1, max_size=3),
    offload=st.sampled_from(["cpu", "stream", "off"]),
)
def test_a_plan_fits_if_any_does_and_wastes_no_memory(sizes, joined, moe_layers, memories, offload):
    span = range(len(sizes))
    host = len(memories)
    points = [n for n in span[1:] if n not in joined] + [len(sizes)]
    moe_layers = frozenset(moe_layers & set(span[:-1]))
    stats = LayerStats(sizes, points, moe_layers, EXPERTS, 2)
    shares = list(enumerate(stats.apportion(span, memories)))

    def fits(placement, device):
        return device == host or used(sizes, moe_layers, placement, device) <= memories[device]

    found = plan(stats, PlacementRequest(span, shares, host=host, offload=offload), fits)
    works = all(fits(found, device) for device in found.devices)
    assert list(found.layer_devices) == sorted(found.layer_devices)
    assert len(found.layer_devices) == len(sizes) and found.layer_devices[0] == 0
    assert all(layer in points for layer in span[1:] if found.layer_devices[layer] != found.layer_devices[layer - 1])
    assert offload == "stream" or not (found.streamed or found.cached_experts)
    assert offload == "cpu" or not (found.host_experts or host in found.layer_devices)
    if fits(Placement((0,) * len(sizes)), 0):
        assert works and found.host is None
    if offload == "cpu":
        assert works == (sum(sizes[: points[0]]) <= memories[0])
        if works and len(memories) == 1 and host in found.layer_devices:
            assert sum(sizes[: min(point for point in points if point > found.layer_devices.count(0))]) > memories[0]
        elif works and len(memories) == 1 and found.host_experts:
            assert used(sizes, moe_layers, found, 0) + EXPERTS > memories[0]
    if offload == "stream" and min(memories) >= SLOTS + len(moe_layers):
        assert works


def test_layers_are_shared_in_proportion_and_nobody_goes_without():
    stats = LayerStats([10] * 8 + [40], range(1, 10))
    assert stats.apportion(range(9), [1, 1]) == [6, 3]
    assert stats.apportion(range(9), [1, 3]) == [3, 6]
    assert stats.apportion(range(9), [1000, 1, 1]) == [7, 1, 1]


@settings(deadline=None, derandomize=True)
@given(slots=st.integers(1, 5), steps=st.lists(st.sets(st.integers(0, 7), min_size=1)))
def test_every_wanted_expert_is_in_its_slot_once(slots, steps):
    lru, held = ExpertLru(slots), {}
    for wanted in steps:
        hits, present, served = lru.hits, wanted & set(held.values()), []
        for slot_of in lru.batches(wanted, lambda expert, slot: held.update({slot: expert})):
            assert all(held[slot] == expert and slot < slots for expert, slot in slot_of.items())
            served += slot_of
        assert sorted(served) == sorted(wanted) and lru.hits - hits == len(present)
    assert lru.hits + lru.misses == sum(map(len, steps))


def test_the_least_recently_used_expert_gives_way():
    lru, loads = ExpertLru(2), []
    for expert in (1, 2, 1, 3, 1, 2):
        list(lru.batches([expert], lambda *load: loads.append(load)))
    assert loads == [(1, 0), (2, 1), (3, 1), (2, 1)]

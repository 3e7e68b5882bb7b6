"""Which cores a pool uses and where its weights lie, on made-up machines."""

import mmap
import os
import sys
from contextlib import closing

import pytest

from infer.host import HUGE_PAGE, Core, core_count, physical_cores
from infer_cpu import numa, threads
from infer_cpu.compiler import Toolchain
from infer_cpu.isa import PLAIN
from infer_cpu.topology import NodeShare, ThreadPlacement, place_threads

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux sets affinities")


def machine(root, siblings, **files):
    """`siblings` has each core's hardware threads. In the name of a file, `__` stands for a slash."""
    texts = {name.replace("__", "/"): text for name, text in files.items()}
    for core in siblings:
        texts |= {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": ",".join(map(str, core)) for cpu in core}
    for name, text in texts.items():
        (root / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "sys/devices" / name).write_text(f"{text}\n")
    return root


def placed(root, allowed, count=None):
    allowed = set(allowed)
    return place_threads(count or core_count(root, allowed), physical_cores(root, allowed), allowed)


@pytest.fixture
def two_sockets(tmp_path):
    """Eight cores with two threads each. The even ones are on node 0, as some firmware numbers them."""
    nodes = {"system__node__node0__cpulist": "0,2,4,6,8,10,12,14", "system__node__node1__cpulist": "1,3,5,7,9,11,13,15"}
    return machine(tmp_path, [(n, n + 8) for n in range(8)], system__node__online="0-1", **nodes)


def test_a_pool_of_the_whole_machine_has_a_core_for_each_thread_node_by_node(two_sockets):
    placement = placed(two_sockets, range(16))
    assert placement.affinities == tuple({n, n + 8} for n in (0, 2, 4, 6, 1, 3, 5, 7))
    assert placement.shares(10) == [range(5), range(5, 10)]


def test_a_smaller_pool_never_picks_among_equal_cores(two_sockets):
    even = set(range(0, 16, 2))
    odd = set(range(1, 16, 2))
    assert placed(two_sockets, range(16), 6).affinities == (even, even, even, odd, odd, odd)
    within_a_node = placed(two_sockets, range(16), 4)
    assert within_a_node.affinities == (None,) * 4
    assert within_a_node.shares(10) == [range(10)]


def test_nodes_get_weights_in_proportion_to_the_cores_that_are_allowed(two_sockets):
    placement = placed(two_sockets, {0, 2, 4, 1})
    assert placement.affinities == ({0, 2, 4},) * 3 + ({1},)
    assert placement.shares(8) == [range(6), range(6, 8)]


def test_without_hyperthreads_a_thread_can_always_leave_a_busy_core(tmp_path):
    assert placed(machine(tmp_path, [(n,) for n in range(8)]), range(8)).affinities == (None,) * 8


def test_a_hybrid_processor_uses_its_performance_cores_unless_more_threads_are_asked_for(tmp_path):
    siblings = [(2 * n, 2 * n + 1) for n in range(6)] + [(n,) for n in range(12, 20)]
    root = machine(tmp_path, siblings, cpu_atom__cpus="12-19")
    assert placed(root, range(20)).affinities == tuple(map(set, siblings[:6]))
    assert placed(root, range(20), 2).affinities == (set(range(12)),) * 2
    assert placed(root, range(20), 14).affinities == (None,) * 14
    assert core_count(root, set(range(12, 20))) == 8
    assert core_count(root, {0, 1, 2, 3, *range(12, 20)}) == 10  # Two performance cores are too few.


@pytest.mark.parametrize(("capacity", "fast"), [(414, range(4, 8)), (870, range(8))])
def test_arm_cores_are_left_out_only_if_they_are_much_slower(tmp_path, capacity, fast):
    capacities = {f"system__cpu__cpu{n}__cpu_capacity": capacity if n < 4 else 1024 for n in range(8)}
    root = machine(tmp_path, [(n,) for n in range(8)], **capacities)
    assert physical_cores(root, set(range(8))) == tuple(Core(0, (n,)) for n in fast)


def on_two_nodes(cpus):
    return ThreadPlacement((frozenset(cpus),) * 2, (NodeShare(1, frozenset(cpus)),) * 2)


def test_a_page_goes_to_the_node_that_reads_most_of_it():
    sizes = [4 * HUGE_PAGE, 5 * HUGE_PAGE // 2, 7 * HUGE_PAGE // 2]  # Cut at 2, 5.25 and 8.25.
    assert numa.page_owners(sizes, on_two_nodes({0})) == [0, 0, 1, 1, 0, 1, 0, 0, 1, 1]


@linux
def test_weights_are_first_written_by_threads_that_are_kept_to_their_node(monkeypatch):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE

    allowed = os.sched_getaffinity(0)
    monkeypatch.setattr(numa, "placement_here", lambda _: on_two_nodes({min(allowed)}))
    before = resident()
    memory = numa.memory_on_nodes([16 * HUGE_PAGE], 16 * HUGE_PAGE + 100, 2)
    assert resident() - before >= 15 * HUGE_PAGE
    assert len(memory) == 16 * HUGE_PAGE + 100
    assert os.sched_getaffinity(0) == allowed


@linux
def test_workers_get_their_affinity_and_the_caller_keeps_its_own(monkeypatch):
    library = Toolchain().build(threads.POOL.source, PLAIN)
    allowed = os.sched_getaffinity(0)
    monkeypatch.setattr(threads, "placement_here", lambda _: on_two_nodes({max(allowed)}))
    before = set(os.listdir("/proc/self/task"))
    with closing(threads.ThreadPool(library, 2)):
        (worker,) = set(os.listdir("/proc/self/task")) - before
        assert os.sched_getaffinity(int(worker)) == {max(allowed)}
        assert os.sched_getaffinity(0) == allowed

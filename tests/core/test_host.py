"""A container's limits, read from a stand-in for the root folder."""

import pytest

from infer.host import core_count, memory_size

V1 = "4:cpu,cpuacct:/pod/app\n3:memory:/pod/app\n2:cpuset:/other\n0::/\n"
V2 = "0::/pod/app\n"


def root_with(root, groups, files):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(f"{text}".encode("latin-1"))
    return root


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (V2, {}, 8),
        (V2, {"pod/app/cpu.max": "max 100000\n"}, 8),
        (V2, {"pod/app/cpu.max": "200000 100000\n"}, 2),
        (V2, {"pod/app/cpu.max": "250000 100000\n"}, 2),
        (V2, {"pod/app/cpu.max": "1000 100000\n"}, 1),
        (V2, {"pod/app/cpu.max": "1600000 100000\n"}, 8),
        (V2, {"pod/app/cpu.max": "400000 100000\n", "pod/cpu.max": "150000 50000\n"}, 3),
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/caf\xe9\n", {"cpu.max": "200000 100000\n"}, 2),
        (V1, {"cpu/pod/app/cpu.cfs_quota_us": -1, "cpu/pod/app/cpu.cfs_period_us": 100000}, 8),
        (V1, {"cpu/pod/app/cpu.cfs_quota_us": 300000, "cpu/pod/app/cpu.cfs_period_us": 100000}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),  # Docker mounts the group itself.
    ],
)
def test_cores_stay_within_the_quota(tmp_path, groups, files, cores):
    assert core_count(root_with(tmp_path, groups, files), set(range(8))) == cores


def test_two_threads_of_a_core_count_once(tmp_path):
    for cpu in range(8):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert [core_count(tmp_path, allowed) for allowed in (set(range(8)), {0, 4}, {0, 1})] == [4, 1, 2]


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        (V2, {"pod/app/memory.max": "max\n"}, None),
        (V2, {"pod/app/memory.max": "5000\n"}, 5000),
        (V2, {"pod/app/memory.max": "5000\n", "pod/memory.max": "4000\n"}, 4000),
        (V1, {"memory/pod/app/memory.limit_in_bytes": "9223372036854771712\n"}, None),
        (V1, {"memory/memory.limit_in_bytes": "3000\n"}, 3000),
    ],
)
def test_memory_stays_within_the_limit(tmp_path, groups, files, limit):
    physical = memory_size(tmp_path)
    assert memory_size(root_with(tmp_path, groups, files)) == (limit or physical)

"""The host's own memory and processors, for backends that run on them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

__all__ = ["HUGE_PAGE", "Core", "HostMemory", "allowed_cpus", "core_count", "memory_size", "physical_cores"]

HUGE_PAGE = 2 << 20
_RELATION_CORE = 0
_SLOW_CAPACITY = 0.6
"""A core with less than this share of the fastest one's capacity is an efficiency core."""
_FEWEST_FAST_CORES = 4
"""With fewer performance cores than this, most of a processor's speed is in its efficiency cores."""


class HostMemory:
    """The memory of a buffer as a NumPy array, for a backend that runs on the host."""

    def __init__(self, array: NDArray[np.uint8]) -> None:
        self.array = array

    @classmethod
    def allocate(cls, nbytes: int, *, huge_pages: bool = False) -> Self:
        """Page-aligned memory that costs nothing until it is written, and goes back to the system when freed."""
        slack = HUGE_PAGE if huge_pages else 0
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        try:
            mapping = mmap.mmap(-1, max(nbytes + slack, 1), **private)
        except (OSError, OverflowError) as error:
            raise MemoryError(str(error)) from None
        advice = getattr(mmap, "MADV_HUGEPAGE" if huge_pages else "MADV_NOHUGEPAGE", None)
        if advice:
            with contextlib.suppress(OSError):  # It is only advice, which a kernel without huge pages refuses.
                mapping.madvise(advice)
        array = np.frombuffer(mapping, np.uint8)
        start = -array.ctypes.data % slack if slack else 0
        return cls(array[start : start + nbytes])

    def write(self, data: NDArray[Any], offset: int = 0) -> None:
        self.array[offset : offset + data.nbytes] = data.reshape(-1).view(np.uint8)

    def read(self, nbytes: int) -> NDArray[np.uint8]:
        return self.array[:nbytes]

    def copy_from(self, other: Self, nbytes: int) -> None:
        self.array[:nbytes] = other.array[:nbytes]

    def free(self) -> None:
        del self.array


def advise_huge_pages(mapping: mmap.mmap) -> None:
    """Ask for a file to be read and mapped in huge pages."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # It is only advice, which a kernel without huge pages refuses.
            mapping.madvise(mmap.MADV_HUGEPAGE)


def lacks_huge_pages(mapping: mmap.mmap, root: Path = Path("/")) -> bool:
    """Whether a mapped file, all of which has been read, lies in small pages although allocated memory would not."""
    if not re.search(r"\[(always|madvise)]", _text(root / "sys/kernel/mm/transparent_hugepage/enabled")):
        return False
    # Only the process's total is quick to read. Its other large mappings come from the same cache.
    kilobytes = re.findall(r"(?:File|Shmem)PmdMapped: *(\d+)", _text(root / "proc/self/smaps_rollup"))
    return 1024 * sum(map(int, kilobytes)) < len(mapping) * 3 // 4


def memory_size(root: Path = Path("/")) -> int | None:
    """Bytes of memory that this process may use, within its container's limit."""
    limits = [int(text) for (text,) in _cgroup(root, "memory", "memory.max") if text.isdigit()]
    limits += [int(text) for (text,) in _cgroup(root, "memory", "memory.limit_in_bytes")]
    with contextlib.suppress(OSError, ValueError):
        limits.append(_physical_memory())
    return min(limits, default=None)


def available_memory(root: Path = Path("/")) -> int | None:
    """Bytes of `memory_size` that other programs leave at present. Where only the size is known, three quarters."""
    size = memory_size(root)
    available = re.search(r"^MemAvailable: *(\d+) kB", _text(root / "proc/meminfo"), re.MULTILINE)
    if size is None:
        return None
    return min(size, 1024 * int(available[1])) if available else size * 3 // 4


def release_free_memory() -> None:
    """Give the system back what has been freed, which glibc keeps resident unless it is told otherwise."""
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "malloc_trim"):
        ctypes.CDLL(None).malloc_trim(0)


@dataclass(frozen=True, order=True)
class Core:
    """A physical core: its NUMA node, and the numbers of its hardware threads that this process may use."""

    node: int
    cpus: tuple[int, ...]


def allowed_cpus() -> set[int]:
    """The hardware threads that the calling thread may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def physical_cores(root: Path = Path("/"), allowed: set[int] | None = None) -> tuple[Core, ...]:
    """The cores within this process's affinity, node by node, without a hybrid processor's efficiency cores.

    Only Linux tells all that. Elsewhere each hardware thread is listed as a core of node 0.
    """
    return _read_cores(root / "sys/devices", frozenset(allowed_cpus() if allowed is None else allowed))


def core_count(root: Path = Path("/"), allowed: set[int] | None = None) -> int:
    """Physical cores that this process may keep busy, within its affinity and its container's quota.

    A part of a core does not count: threads that overdraw the quota are all stopped until its next period.
    """
    cores = len(physical_cores(root, allowed))
    quotas = [text.split() for (text,) in _cgroup(root, "cpu", "cpu.max")]
    quotas += _cgroup(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    shares = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, min([cores, _fast_cores() or cores, *shares]))


@functools.cache
def _read_cores(devices: Path, allowed: frozenset[int]) -> tuple[Core, ...]:
    node_of: dict[int, int] = {}
    for node in _numbers(devices / "system/node/online"):
        node_of.update(dict.fromkeys(_numbers(devices / f"system/node/node{node}/cpulist"), node))
    siblings: dict[str, list[int]] = {}
    for cpu in sorted(allowed):
        key = _text(devices / f"system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        siblings.setdefault(key, []).append(cpu)
    cores = sorted(Core(node_of.get(cpus[0], 0), tuple(cpus)) for cpus in siblings.values())

    # Intel lists its efficiency cores, and Arm gives each core a capacity.
    efficient = set(_numbers(devices / "cpu_atom/cpus"))
    capacities = {core: int(_text(devices / f"system/cpu/cpu{core.cpus[0]}/cpu_capacity") or 0) for core in cores}
    least_capacity = _SLOW_CAPACITY * max(capacities.values(), default=0)
    fast = [core for core in cores if core.cpus[0] not in efficient and capacities[core] >= least_capacity]
    return tuple(fast if len(fast) >= _FEWEST_FAST_CORES else cores)


def _numbers(path: Path) -> list[int]:
    """The numbers in a file such as `0-3,8`."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", _text(path))
    return [number for first, last in ranges for number in range(int(first), int(last or first) + 1)]


def _physical_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, and then the total.
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            raise ctypes.WinError()
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _fast_cores() -> int:
    """Count the physical cores on Windows, and those of the fastest kind on macOS. If that is unknown, return 0."""
    if sys.platform == "win32":
        query = ctypes.windll.kernel32.GetLogicalProcessorInformationEx
        size = ctypes.c_uint32()
        query(_RELATION_CORE, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        end = size.value if query(_RELATION_CORE, records, ctypes.byref(size)) else 0
        count = offset = 0
        while offset < end:  # Each core has a record, with its length in its second word.
            count += 1
            offset += struct.unpack_from("II", records, offset)[1]
        return count
    if sys.platform == "darwin":
        query = ctypes.CDLL(None).sysctlbyname
        cores = ctypes.c_int()
        size = ctypes.c_size_t(4)
        for name in (b"hw.perflevel0.physicalcpu", b"hw.physicalcpu"):
            if query(name, ctypes.byref(cores), ctypes.byref(size), None, ctypes.c_size_t(0)) == 0:
                return cores.value
    return 0


def _cgroup(root: Path, controller: str, *files: str) -> Iterator[list[str]]:
    """The files' contents in this process's control group and in each above it, in version 1 or 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            path = Path(group.lstrip("/"))
            for folder in (path, *path.parents):
                texts = [_text(mount / folder / file) for file in files]
                if all(texts):
                    yield texts


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""

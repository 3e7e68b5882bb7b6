"""An H100 on paper: its description, how many workgroups it holds, and a driver for it that runs nothing."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from infer.backend import DeviceInfo
from infer.buffers import Buffer
from infer.checkpoints import StoredTensor
from infer.gpu import Dispatch, GpuDevice
from infer.lang import Kernel
from infer.tensor import Matrix
from infer_cuda.backend import CudaBackend

ARCHITECTURE = 90
MULTIPROCESSORS = 132
WARP = 32

_REGISTERS = 65536
_WARPS = 64
_WORKGROUPS = 32
_SHARED = 228 << 10
_RESERVED_SHARED = 1 << 10
_KEPT = 8 << 20
"""The contents of a larger allocation are not kept. No step table is as large."""


class _Runtime:
    """The calls of the CUDA runtime with which the backend describes a card."""

    CUDARuntimeError = RuntimeError

    def driverGetVersion(self) -> int:
        return 13000

    def runtimeGetVersion(self) -> int:
        return 13000

    def getDeviceCount(self) -> int:
        return 1

    def getDeviceProperties(self, device: int) -> dict[str, Any]:
        return {
            "name": b"H100 on paper",
            "major": ARCHITECTURE // 10,
            "minor": ARCHITECTURE % 10,
            "totalGlobalMem": 80 << 30,
            "integrated": 0,
            "multiProcessorCount": MULTIPROCESSORS,
            "maxGridSize": (2**31 - 1, 65535, 65535),
            "maxThreadsPerBlock": 1024,
            "maxThreadsPerMultiProcessor": WARP * _WARPS,
            "regsPerMultiprocessor": _REGISTERS,
            "sharedMemPerBlock": 48 << 10,
            "sharedMemPerBlockOptin": _SHARED - _RESERVED_SHARED,
            "sharedMemPerMultiprocessor": _SHARED,
            "kernelExecTimeoutEnabled": 0,
        }


def h100() -> DeviceInfo:
    """The card as the CUDA backend describes it."""
    backend = CudaBackend()
    backend.runtime = _Runtime()
    return backend.devices()[0]


def resident_workgroups(threads: int, registers: int, shared_bytes: int) -> int:
    """How many workgroups one multiprocessor holds at a time, by the rules of NVIDIA's occupancy calculator."""
    warps = -(-threads // WARP)
    warp_registers = -(-registers // 8) * 8 * WARP
    warps_in_registers = _REGISTERS // 4 // warp_registers * 4  # Each of four schedulers has its own registers.
    in_shared_memory = _SHARED // (-(-shared_bytes // 128) * 128 + _RESERVED_SHARED)
    return min(_WORKGROUPS, _WARPS // warps, warps_in_registers // warps, in_shared_memory)


class IdleMemory:
    """An allocation that keeps only what the host has written to it."""

    def __init__(self, driver: IdleDriver, nbytes: int) -> None:
        self._driver = driver
        self.nbytes = nbytes
        self.written: NDArray[np.uint8] | None = None

    def write(self, data: NDArray[Any], offset: int = 0) -> None:
        if self.nbytes > _KEPT:
            return
        if self.written is None:
            self.written = np.zeros(self.nbytes, np.uint8)
        self.written[offset : offset + data.nbytes] = data.reshape(-1).view(np.uint8)

    def read(self, nbytes: int) -> NDArray[np.uint8]:
        return self._driver.read(nbytes)

    def copy_from(self, other: Self, nbytes: int) -> None:
        """Only the KV cache is copied, and nothing is known of its contents."""

    def free(self) -> None:
        self.written = None


class IdleDriver:
    """A `Driver` that lists what is submitted, counts what is read back, and computes nothing."""

    def __init__(self) -> None:
        self.submitted: list[Sequence[Dispatch]] = []
        self.bytes_read = 0
        self._contents: Callable[[int], NDArray[np.uint8]] = _zeros
        self._launch_seconds = 0.0
        self._busy_until = 0.0

    @contextmanager
    def pretending(self, contents: Callable[[int], NDArray[np.uint8]], launch_seconds: float) -> Iterator[None]:
        """Inside, a read sleeps until the launches before it would have ended, and gives `contents(nbytes)`."""
        self._contents = contents
        self._launch_seconds = launch_seconds
        try:
            yield
        finally:
            self._contents = _zeros
            self._launch_seconds = 0.0

    def source(self, kernel: Kernel) -> str:
        return f"{kernel.name} at {id(kernel)}"

    def compile(self, kernels: Sequence[tuple[Kernel, Any]]) -> list[Kernel]:
        return [kernel for kernel, _ in kernels]

    def allocate(self, nbytes: int) -> IdleMemory:
        return IdleMemory(self, nbytes)

    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        def submit() -> None:
            self.submitted.append(dispatches)
            self._busy_until = max(self._busy_until, time.perf_counter()) + len(dispatches) * self._launch_seconds

        return submit

    def read(self, nbytes: int) -> NDArray[np.uint8]:
        time.sleep(max(self._busy_until - time.perf_counter(), 0))
        self.bytes_read += nbytes
        return self._contents(nbytes)

    def close(self) -> None:
        self.submitted.clear()


class WeightlessDevice(GpuDevice):
    """Allocates the buffers of matrices and leaves them empty, so a model needs no file."""

    def store(self, matrices: Sequence[tuple[StoredTensor, Matrix]]) -> list[Buffer]:
        return [self.pool.acquire(matrix.nbytes, stored.name) for stored, matrix in matrices]


def _zeros(nbytes: int) -> NDArray[np.uint8]:
    return np.zeros(nbytes, np.uint8)

"""The backend and its device. Buffers are the host's memory, and matrices are read where they lie in the file."""

import math
from collections.abc import Callable, Sequence
from typing import cast

from infer import Settings
from infer.backend import DeviceInfo, Part
from infer.buffers import Buffer, BufferPool
from infer.cache import fingerprint
from infer.checkpoints import StoredTensor
from infer.formats import Format
from infer.host import HostMemory, memory_size
from infer.kernels import Launch, PerRows
from infer.step import StepTable
from infer.tensor import InPlace, Matrix

from infer_llvm.dialect import translate
from infer_llvm.jit import Jit, processor


class LlvmBackend:
    name = "llvm"

    def devices(self) -> list[DeviceInfo]:
        # The priority is below the cpu backend's, so that `auto` keeps to that one.
        return [DeviceInfo(self.name, "host", processor(), "cpu", memory=memory_size(), priority=-1)]

    def open(self, device: DeviceInfo, settings: Settings) -> "LlvmDevice":
        return LlvmDevice(device, settings)


class LlvmDevice:
    def __init__(self, info: DeviceInfo, settings: Settings) -> None:
        self.info, self.pool = info, BufferPool(HostMemory.allocate, settings.memory_limit)
        self._jit = Jit()

    def buckets(self, max_rows: int) -> list[int]:
        return [max_rows]  # Grids follow the step table, so one recording serves every size of step.

    def layout(self, format: Format, *, multiplied: bool) -> InPlace:
        return InPlace(format)

    def store(self, matrices: Sequence[tuple[StoredTensor, Matrix]]) -> list[Buffer]:
        return [self.pool.adopt(HostMemory(stored.data), 0, stored.name) for stored, _ in matrices]

    def source(self, launch: Launch) -> str:
        return translate(launch.code)

    def identify(self, launches: Sequence[Launch]) -> str:
        return fingerprint(*map(self.source, launches))

    def prepare(self, launches: Sequence[Launch], matrices: Sequence[tuple[StoredTensor, Matrix]]) -> None:
        for launch in launches:
            self._jit.compile(self.source(launch))

    def record(self, parts: Sequence[Part]) -> Callable[[], None]:
        calls = [self._call(launch, part.table) for part in parts for launch in part.launches]

        def replay() -> None:
            for call in calls:
                call()

        return replay

    def close(self) -> None:
        self._jit.close()
        self.pool.close()

    def _call(self, launch: Launch, table: Buffer) -> Callable[[], None]:
        run = self._jit.bind(self.source(launch), [_host(buffer).array.ctypes.data for buffer in launch.arguments])
        step = StepTable(_host(table).array.view("int32"))

        def groups(axis: int | PerRows) -> int:
            return math.ceil(step.rows / axis.count) if isinstance(axis, PerRows) else axis

        return lambda: run(*map(groups, launch.grid))


def _host(buffer: Buffer) -> HostMemory:
    return cast(HostMemory, buffer.memory)

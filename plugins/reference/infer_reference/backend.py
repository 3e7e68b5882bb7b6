"""A device whose buffers are NumPy arrays, and whose launches are calls to `Op.compute`."""

from __future__ import annotations

import inspect
import os
import textwrap
import threading
from collections.abc import Callable, Sequence

import numpy as np

from infer import Settings
from infer.backend import DeviceInfo, Part
from infer.buffers import Buffer, BufferPool
from infer.checkpoints import StoredTensor
from infer.formats import Format
from infer.host import HostMemory, memory_size
from infer.kernels import Candidate, Launch, Site
from infer.ops import Floats, Op, Select
from infer.step import StepTable
from infer.tensor import PAGE, InPlace, Layout, Matrix, Pages, Rows, Slots, Spec

DEFINITION = Candidate("definition", None, lambda site: [Launch(site, (*site.inputs, *site.outputs))])

# OpenBLAS stops its threads before a fork, and a product that is under way in the parent then never ends.
# So a fork waits for the op that is running.
_COMPUTING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_COMPUTING.acquire, after_in_parent=_COMPUTING.release, after_in_child=_COMPUTING.release
    )


class ReferenceBackend:
    """Offers one device, NumPy, against which every other backend is checked."""

    name = "reference"

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(self.name, "numpy", f"NumPy {np.__version__}", "reference", memory=memory_size())]

    def open(self, device: DeviceInfo, settings: Settings) -> ReferenceDevice:
        return ReferenceDevice(device, settings)


class ReferenceDevice:
    """Runs each op's definition. A matrix is decoded to float32 at its first use, and that copy is outside the pool."""

    def __init__(self, info: DeviceInfo, settings: Settings) -> None:
        self.info = info
        self.pool = BufferPool(HostMemory.allocate, settings.memory_limit)
        self._decoded: dict[Buffer, Floats] = {}

    def buckets(self, max_rows: int) -> list[int]:
        return [max_rows]

    def layout(self, format: Format, *, multiplied: bool) -> Layout:
        return InPlace(format)

    def prepare(self, launches: Sequence[Launch], matrices: Sequence[tuple[StoredTensor, Matrix]]) -> None:
        """Nothing is compiled."""

    def store(self, matrices: Sequence[tuple[StoredTensor, Matrix]]) -> list[Buffer]:
        # Reading may fail, so all of it comes before the first buffer.
        memories = [(HostMemory(stored.data), stored.name) for stored, _ in matrices]
        return [self.pool.adopt(memory, 0, name) for memory, name in memories]

    def identify(self, launches: Sequence[Launch]) -> str:
        return " ".join(type(launch.code.op).__name__ for launch in launches)

    def source(self, launch: Launch) -> str:
        return textwrap.dedent(inspect.getsource(launch.code.op.compute))

    def record(self, parts: Sequence[Part]) -> Callable[[], None]:
        def replay() -> None:
            for part in parts:
                step = StepTable(_bytes(part.table).view(np.int32))
                for launch in part.launches:
                    self._run(launch.code, launch.arguments, step)

        return replay

    def close(self) -> None:
        self._decoded.clear()
        self.pool.close()

    def _run(self, site: Site[Op], buffers: Sequence[Buffer], step: StepTable) -> None:
        # Only a selection reads beyond the step's own rows.
        rows = None if isinstance(site.op, Select) else step.rows
        inputs = [self._view(b, operand.spec, rows) for b, operand in zip(buffers, site.inputs, strict=False)]
        with _COMPUTING:
            results = site.op.compute(step, *inputs)
        for buffer, operand, result in zip(buffers[len(inputs) :], site.outputs, results, strict=True):
            self._view(buffer, operand.spec, step.rows)[:] = result

    def _view(self, buffer: Buffer, spec: Spec, rows: int | None) -> Floats:
        data = _bytes(buffer)
        match spec:
            case Rows():
                usable = len(data) // spec.row_bytes * spec.row_bytes
                return data[:usable].view(np.float32).reshape(-1, spec.width)[:rows]
            case Slots():
                return data.view(np.float32).reshape(-1, spec.width)
            case Pages():
                return data.view(spec.token.base).reshape(-1, PAGE, *spec.token.shape)
            case Matrix(layout=InPlace(format)):
                if buffer not in self._decoded:
                    self._decoded[buffer] = format.decode(data).reshape(spec.rows, spec.columns)
                return self._decoded[buffer]
        return data.view(np.float32)


def _bytes(buffer: Buffer) -> Floats:
    assert isinstance(buffer.memory, HostMemory)
    return buffer.memory.array

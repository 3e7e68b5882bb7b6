"""Devices of any speed that run nothing. Each submission only moves a fake clock on, by the work that it holds."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np

import infer
from infer.backend import DeviceInfo, DeviceLost, Limits
from infer.gpu import WATCHDOG_WORK, GpuDevice
from infer.kernels import STEP, Candidate, Launch
from infer.step import StepTable
from infer.tensor import InPlace

WATCHDOG_SECONDS = 2.0
_TABLE_BYTES = 1 << 18


@dataclass
class Clock:
    now: float = 0.0

    def __call__(self) -> float:
        return self.now


@dataclass
class Simulated:
    """A plugin with one backend, which has one device."""

    name: str
    clock: Clock
    speed: float
    """Multiply-adds a second."""
    bytes_per_weight: float
    """In the one format that all its matrices must have."""
    description: dict = field(default_factory=dict)
    """Fields of its `DeviceInfo`."""
    attention_work: float = 0
    """What one layer's attention costs for each position that a row sees."""
    submissions: list[float] = field(default_factory=list)
    """The seconds that each has taken."""
    recordings: int = 0
    waits: int = 0
    opened: int = 0

    def devices(self):
        info = DeviceInfo(self.name, "0", self.name.title(), "gpu", limits=Limits(work=WATCHDOG_WORK))
        return [replace(info, **self.description)]

    def open(self, device, settings):
        self.opened += 1
        return _Device(device, self, settings)

    @infer.hookimpl
    def infer_backends(self):
        return [self]

    @infer.hookimpl
    def infer_kernels(self, device):
        def plan(site):
            return [Launch(type(site.op).__name__, (STEP, *site.inputs, *site.outputs))]

        return [Candidate("simulated", None, plan)] if device.backend == self.name else []


class _Memory:
    """It keeps only as much as a step table needs, and reads as zeros."""

    def __init__(self, card):
        self._card = card
        self.words = None

    def write(self, data, offset=0):
        if not offset and data.dtype == np.int32 and data.nbytes <= _TABLE_BYTES:
            self.words = data.copy()

    def read(self, nbytes):
        self._card.waits += 1
        return np.zeros(nbytes, np.uint8)

    def copy_from(self, other, nbytes):
        pass

    def free(self):
        pass


class _Device(GpuDevice):
    def __init__(self, info, card, settings):
        super().__init__(info, SimpleNamespace(allocate=lambda _: _Memory(card), close=lambda: None), settings)
        self._card = card

    def layout(self, format, *, multiplied):
        return InPlace(format)

    def identify(self, launches):
        return " ".join(launch.code for launch in launches)

    def prepare(self, launches, matrices):
        pass

    def record(self, parts):
        card = self._card
        card.recordings += 1
        loads = [(part.table, *self._load_of(part)) for part in parts]

        def replay():
            work = 0
            for table, weights, layers in loads:
                step = StepTable(table.memory.words)
                work += int(step.rows) * weights
                if layers:
                    work += layers * card.attention_work * int((step.position(np.arange(step.rows)) + 1).sum())
            card.submissions.append(work / card.speed)
            card.clock.now += card.submissions[-1]
            if card.submissions[-1] > WATCHDOG_SECONDS:
                raise DeviceLost(f"the watchdog ended a submission of {card.submissions[-1]:.1f} s")

        return replay

    def _load_of(self, part):
        """The weights that a row is multiplied by, and the layers of attention. They are told by their buffers."""
        buffers = {each for launch in part.launches for each in launch.arguments if hasattr(each, "label")}
        is_matrix = (each for each in buffers if "weight" in each.label and "norm" not in each.label)
        weight_bytes = sum(each.nbytes for each in is_matrix if "embd" not in each.label)
        return weight_bytes / self._card.bytes_per_weight, sum(each.label == "the KV cache" for each in buffers) // 2

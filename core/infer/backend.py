"""What a backend supplies: devices that store matrices, lend buffers, and record launches for replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from infer.errors import InferError
from infer.hardware import InstalledGpu, installed_gpus

if TYPE_CHECKING:
    from infer.buffers import Buffer, BufferPool
    from infer.checkpoints import StoredTensor
    from infer.formats import Format
    from infer.kernels import Launch
    from infer.settings import Settings
    from infer.tensor import Layout, Matrix

__all__ = ["Backend", "Device", "DeviceInfo", "DeviceLost", "Limits", "Part", "Unavailable"]
__all__ += ["KnowsFreeMemory", "ShowsSource"]  # What a device may also offer.
__all__ += ["Advice", "GivesAdvice", "InstalledGpu", "installed_gpus"]  # For a GPU that no backend can use yet.


class Unavailable(InferError):
    """A backend has no device here. The message says why, and how to get one."""


class DeviceLost(InferError):
    """The device was reset or removed, or the weights on it are gone. Nothing on it can be used again."""


@dataclass(frozen=True)
class Limits:
    """What a device allows. The defaults are those of one that has no such limit."""

    binding: int = 2**62
    """Bytes in one buffer, as a kernel sees it."""
    bindings: int = 2**31
    """Buffers that one kernel sees."""
    groups: int = 2**31
    """Workgroups along one axis of a grid."""
    workgroup: int = 2**31
    """Invocations in a workgroup."""
    shared: int = 2**31
    """Bytes of workgroup memory."""
    work: int = 2**62
    """Multiply-adds in one submission. A GPU that sets any limit has a watchdog, and gets fewer if it is slow."""


@dataclass(frozen=True)
class DeviceInfo:
    """What a backend reports about one of its devices, without opening it."""

    backend: str
    id: str
    """The value of the setting `device` that selects it."""
    name: str
    kind: Literal["gpu", "cpu", "software", "reference", "emulated"]
    """`software` is a GPU driver that runs on the processor, and `emulated` is test equipment. `--backend auto` takes
    only the first two."""
    features: frozenset[str] = frozenset()
    memory: int | None = None
    priority: int = 0
    """Among devices of one kind, the highest is preferred."""
    driver: str = ""
    """The driver or compiler, with its version."""
    limits: Limits = Limits()
    subgroup: int = 0
    """With the feature `subgroups`: the size that the backend can hold every subgroup to, with all of them full."""
    tile: tuple[int, int, int] | None = None
    """With the feature `matrix`: (m, n, k) of a product of 16-bit floats on the matrix units."""
    cores: int = 0
    """A GPU's multiprocessors or compute units, or 0 if its driver does not say. Grids are sized to fill them."""
    is_integrated: bool = False
    """Whether it is a GPU that shares the host's memory. `--backend auto` first measures one against the CPU."""

    @property
    def is_remote(self) -> bool:
        """Whether its memory is not the host's, so that top-k on the device is faster than reading logits back."""
        return self.kind not in ("cpu", "reference")

    @property
    def prefill_chunk(self) -> int:
        """The tokens in a step that fill this device, which is the default of the setting."""
        if self.kind != "gpu":
            return 256
        tokens = min(max(16 * self.cores, 512), 2048)
        return 1 << tokens.bit_length() - 1

    def restricted(self, settings: Settings) -> DeviceInfo:
        """This device without the features that the settings hide, and with the limits that they lower."""
        features = self.features - set(settings.hide_features)
        if "subgroups" not in features:
            features -= {"matrix"}
        limits = {name: min(value, getattr(self.limits, name)) for name, value in settings.limits}
        return replace(
            self,
            features=features,
            limits=replace(self.limits, **limits),
            subgroup=self.subgroup if "subgroups" in features else 0,
            tile=self.tile if "matrix" in features else None,
        )


@dataclass(frozen=True)
class Part:
    """Launches to record, with buffers in place of operands. They share a step table of at most `max_rows` rows."""

    launches: Sequence[Launch]
    table: Buffer
    max_rows: int


class Backend(Protocol):
    """A way to run kernels, such as CUDA or the CPU. It lists its devices, and opens one for a model."""

    @property
    def name(self) -> str: ...

    def devices(self) -> Sequence[DeviceInfo]:
        """List at least one device, or raise `Unavailable`."""

    def open(self, device: DeviceInfo, settings: Settings) -> Device: ...


class Device(Protocol):
    """A device that one model has opened, with its memory and its kernels. It is called from one thread at a time."""

    @property
    def info(self) -> DeviceInfo: ...

    @property
    def pool(self) -> BufferPool: ...

    def buckets(self, max_rows: int) -> Sequence[int]:
        """Row counts to record for, rising to `max_rows`. A step replays the smallest that holds it."""

    def layout(self, format: Format, *, multiplied: bool) -> Layout:
        """How to store a matrix, which is multiplied or only has rows looked up. It never depends on free memory."""

    def prepare(self, launches: Sequence[Launch], matrices: Sequence[tuple[StoredTensor, Matrix]]) -> None:
        """Compile ahead of time, in one batch, for what will be recorded and stored."""

    def store(self, matrices: Sequence[tuple[StoredTensor, Matrix]]) -> Sequence[Buffer]:
        """Bring each matrix into its layout, without holding it twice. If it fails, it leaves no buffer behind."""

    def identify(self, launches: Sequence[Launch]) -> str:
        """A short text that changes with the launches' code."""

    def record(self, parts: Sequence[Part]) -> Callable[[], None]:
        """A function that submits all the launches, in order. It need not wait for them."""

    def close(self) -> None:
        """Close the pool, and free everything else."""


@dataclass(frozen=True)
class Advice:
    """One short sentence on what to install for a GPU. The advice with the highest priority is shown."""

    text: str
    priority: int = 0


@runtime_checkable
class GivesAdvice(Protocol):
    """A backend that can say how to put to use a GPU that `auto` has to pass over. It imports no library for that."""

    def advice_for(self, gpu: InstalledGpu) -> Advice | None: ...


@runtime_checkable
class KnowsFreeMemory(Protocol):
    """A device that can tell what other programs have left of its memory. So may the driver of a GPU."""

    def free_memory(self) -> int | None: ...


@runtime_checkable
class ShowsSource(Protocol):
    """A device that can also give a launch's code as text, for `infer inspect --plan --source`."""

    def source(self, launch: Launch) -> str: ...

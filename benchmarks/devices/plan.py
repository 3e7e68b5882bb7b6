"""What the report checks on each device, in which order, and in what share of the time. It is policy, with no I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from benchmarks.published import SHAPES, Shape

FORMAT = "Q4_K_M"
FIRST_CELLS = ("arch/qwen3", "matmul/Q4_K", "attention")
"""The cells of the matrix that the timed model rests on."""

_CARD_MEMORY = 7 << 30
_OVERRUN = 2
"""A job may take this many times its fair share of the time that is left, since those after it tell less."""


@dataclass(frozen=True)
class Check:
    """One result of the report. `kind` names a method of the worker's `Session`, which is given the `arguments`."""

    kind: str
    arguments: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return _TITLES[self.kind].format(*self.arguments)


_TITLES = {
    "device": "finding the device",
    "weights": "writing the model",
    "cell": "{}",
    "bandwidth": "the bandwidth",
    "arithmetic": "the multiply-add ceilings",
    "load": "loading the model",
    "agreement": "prefill against decode",
    "decode": "decode of {} at depth {}",
    "prefill": "prefill of {}",
    "unfused_decode": "unfused decode of {} at depth {}",
    "unfused_prefill": "unfused prefill of {}",
    "launches": "the launches of {} × {} tokens at depth {}",
}


@dataclass(frozen=True)
class Outcome:
    """What became of a check. One that was cut off by the time limit may be tried again."""

    status: Literal["done", "failed", "too large", "cut off"]
    values: dict[str, Any] = field(default_factory=dict)
    detail: str = ""


@dataclass(frozen=True)
class Sizes:
    """The model and the sizes with which a kind of device is timed."""

    label: str
    shape: Shape
    streams: tuple[int, ...]
    many_streams: int
    depths: tuple[int, ...]
    """From the shallowest, where one stream is judged. Several streams are timed at the second."""
    prompts: tuple[int, int]

    @property
    def one_stream(self) -> Check:
        return Check("decode", (1, self.depths[0]))

    @property
    def under_load(self) -> Check:
        return Check("decode", (self.many_streams, self.depths[1]))

    @property
    def by_streams(self) -> list[Check]:
        return [Check("decode", (streams, self.depths[1])) for streams in self.streams]

    @property
    def by_depth(self) -> list[Check]:
        return [Check("decode", (1, depth)) for depth in self.depths]

    @property
    def prefills(self) -> list[Check]:
        return [Check("prefill", (tokens,)) for tokens in self.prompts]

    @property
    def unfused(self) -> dict[Check, Check]:
        """The checks that are repeated without fusion, with their twins."""
        fused = self.one_stream, self.under_load, self.prefills[0]
        return {check: replace(check, kind=f"unfused_{check.kind}") for check in fused}

    @property
    def profiles(self) -> list[Check]:
        """Steps of so many streams, with so many tokens each, at a depth."""
        steps = (1, 1, self.depths[1]), (self.many_streams, 1, self.depths[1]), (1, self.prompts[0], 0)
        return [Check("launches", step) for step in steps]


_STREAMS = (1, 2, 4, 8, 9, 16, 17, 32, 33, 64)
_CARD = Sizes("the Qwen3-8B shape", SHAPES["qwen3-8b"], _STREAMS, 32, (0, 1024, 4096, 16384), (512, 16384))
_SMALL = SHAPES["qwen3-0.6b"]
_TINY = replace(_SMALL.cut(2), width=256, heads=4, kv_heads=2, mlp_width=512, vocab=1024)
SIZES = {
    "card": _CARD,
    "small-card": replace(_CARD, label="the Qwen3-0.6B shape", shape=_SMALL),
    "cpu": Sizes("the Qwen3-0.6B shape, at small sizes", _SMALL, (1, 2, 4, 8, 9, 32), 8, (0, 128, 2048), (128, 512)),
    "tiny": Sizes("a tiny model of two layers, at tiny sizes", _TINY, (1, 2, 8, 9), 9, (0, 64, 256), (32, 128)),
}


@dataclass(frozen=True)
class Device:
    """A backend's best device."""

    backend: str
    kind: str
    priority: int
    description: str
    features: Sequence[str]
    memory: int | None
    subjects: Sequence[str]
    """The cells of the matrix."""
    sizes: str = "tiny"


def sizes_for(device: Device, devices: Sequence[Device]) -> str:
    """The name of a device's sizes. A GPU that does not tell its memory is taken for the one that the others see."""
    if device.kind != "gpu":
        return "cpu" if device.kind == "cpu" else "tiny"
    told = (each.memory for each in [device, *ranked(devices)] if each.kind == "gpu" and each.memory)
    return "card" if next(told, _CARD_MEMORY) >= _CARD_MEMORY else "small-card"


@dataclass(frozen=True)
class Job:
    """Checks that one process makes on one backend, in order."""

    backend: str
    checks: Sequence[Check]
    sizes: str = "tiny"


@dataclass(frozen=True)
class Stage:
    """Jobs that run at the same time. One that is timed has a stage to itself."""

    jobs: Sequence[Job]
    weight: float


def ranked(devices: Sequence[Device]) -> list[Device]:
    """Real GPUs, from the one that would be chosen, then the CPU, then software."""
    return sorted(devices, key=lambda each: (each.kind != "gpu", each.kind != "cpu", -each.priority, each.backend))


def stages_for(devices: Sequence[Device]) -> list[Stage]:
    """First whether a model runs right, then the figures that have targets, then the sweeps, then the whole matrix.

    Beside a real GPU, other devices come last, and get little of the time.
    """
    devices = ranked(devices)
    main = [device for device in devices if device.kind == "gpu"] or devices
    others = [device for device in devices if device not in main]

    def job(device: Device, checks: Sequence[Check]) -> Job:
        return Job(device.backend, checks, device.sizes)

    def cells(device: Device, *, first: bool) -> Job:
        subjects = FIRST_CELLS if first else dict.fromkeys([*FIRST_CELLS, *device.subjects])
        return job(device, [Check("cell", (subject,)) for subject in subjects])

    def headline(device: Device) -> list[Check]:
        sizes = SIZES[device.sizes]
        short, long = sizes.prefills
        start = [Check("bandwidth"), Check("load"), sizes.one_stream, Check("agreement")]
        return [*start, short, sizes.under_load, Check("arithmetic"), long]

    def sweeps(device: Device) -> list[Check]:
        sizes = SIZES[device.sizes]
        profiles = sizes.profiles if device.kind != "cpu" else []  # There, `infer profile` is as good.
        checks = dict.fromkeys([*profiles, *sizes.by_streams, *sizes.by_depth, *sizes.unfused.values()])
        return [check for check in checks if check not in headline(device)]

    if not devices:
        return []
    best, *rest = main
    return [
        Stage([*(cells(device, first=True) for device in main), job(best, [Check("weights")])], 2),
        Stage([job(best, headline(best))], 6),
        Stage([job(best, sweeps(best))], 3),
        *(Stage([job(device, headline(device))], 3) for device in rest),
        Stage([cells(device, first=False) for device in main], 3),
        *(Stage([job(device, sweeps(device))], 1) for device in rest),
        *(Stage([job(device, [*cells(device, first=True).checks, *headline(device)])], 0.5) for device in others),
        *(Stage([job(device, [*sweeps(device), *cells(device, first=False).checks])], 0.1) for device in others),
    ]


def allowance(stages: Sequence[Stage], seconds_left: float) -> float:
    """The seconds that the first of the remaining stages may take. What it does not use passes to the others."""
    share = stages[0].weight / sum(stage.weight for stage in stages)
    return seconds_left * min(_OVERRUN * share, (1 + share) / 2)

"""Finds and opens the devices that the backend, `device` and `layer_split` settings name."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from infer.backend import Backend, Device, DeviceInfo, GivesAdvice, Unavailable, installed_gpus
from infer.cache import cached_file, fingerprint
from infer.errors import InferError, UsageError, unknown
from infer.forking import USE_SPAWN, fork_unsafe
from infer.host import core_count
from infer.plugins import Plugins
from infer.settings import Settings, read_split

log = logging.getLogger("infer")

_SMALL_CARD = 5 << 30
"""A card with less memory than this may be slower than the CPU, as an integrated GPU may."""

_started_drivers: dict[str, tuple[int, list[DeviceInfo]]] = {}
"""By backend: the process that started its GPU driver, and the devices that it found. A forked child inherits this."""


def first_device(plugins: Plugins, backend: str, settings: Settings) -> DeviceInfo:
    if not settings.layer_split:
        return choose_device(plugins, backend, settings.device).restricted(settings)
    shares = read_split(settings.layer_split)
    first = shares[0]
    if backend != "auto" and backend not in [share.backend for share in shares]:
        raise UsageError(f"the backend is {backend}, and layer_split does not name it. Leave out one of them.")
    if settings.device is not None:
        raise UsageError(
            f"layer_split names its own devices, as in {first.backend}:{settings.device}. Leave out device."
        )
    return choose_device(plugins, first.backend, first.device).restricted(settings)


def choose_device(plugins: Plugins, backend: str, wanted: str | None, *, quietly: bool = False) -> DeviceInfo:
    """The best device of a backend, or the one that is wanted. `auto` takes a real GPU, unless the CPU is faster."""
    if not isinstance(backend, str) or backend != "auto":
        devices = _devices_of(plugins.backends[backend])
    else:
        devices, reasons = _real_devices(plugins)
        if not devices:
            raise Unavailable(f"no backend has a device.{''.join(reasons)} See `infer doctor`.")
        if wanted is None:
            best = _best_not_slower_than_cpu(plugins, devices)
            _warn_of_unusable_gpu(plugins, best, devices)
            return best
    if wanted is not None:
        ids = {device.id for device in devices}
        if wanted not in ids:
            raise unknown("device", wanted, ids)
        devices = [device for device in devices if device.id == wanted]
    best = min(devices, key=_rank)
    if best.kind == "software" and not quietly:
        log.warning("%s is a software driver, so it is slow. --backend cpu is faster here.", best.name)
    return best


def peers_of(plugins: Plugins, first: DeviceInfo) -> list[DeviceInfo]:
    """The backend's other GPUs of the same class. An integrated one does not help a card."""
    devices = sorted(_devices_of(plugins.backends[first.backend]), key=_rank) if first.kind == "gpu" else []
    return [each for each in devices if (each.kind, each.priority) == ("gpu", first.priority) and each.id != first.id]


def processor(plugins: Plugins) -> DeviceInfo | None:
    """The best CPU device, if any backend has one."""
    return min((device for device in _real_devices(plugins)[0] if device.kind == "cpu"), key=_rank, default=None)


def open_device(plugins: Plugins, info: DeviceInfo, settings: Settings) -> Device:
    if _inherited_devices(info.backend):
        raise Unavailable(
            f"the {info.backend} backend cannot be used in a process that was forked after its driver started. "
            f"{USE_SPAWN}, or use the cpu backend."
        )
    return plugins.backends[info.backend].open(info, settings)


def _best_not_slower_than_cpu(plugins: Plugins, devices: Sequence[DeviceInfo]) -> DeviceInfo:
    ranked = sorted(devices, key=_rank)
    cpu = next((device for device in ranked if device.kind == "cpu"), None)
    if cpu is None:
        return ranked[0]
    best = next((gpu for gpu in ranked if gpu.kind == "gpu" and _slowdown(plugins, gpu, cpu) <= 1), cpu)
    first = ranked[0]
    if best is not first:
        log.warning(
            "using %s, because %s on %s measured %.1f times as slow as the CPU. --backend %s uses it anyway.",
            "the CPU" if best is cpu else f"{best.name} on {best.backend}",
            first.name,
            first.backend,
            _slowdown(plugins, first, cpu),
            first.backend,
        )
    return best


def _slowdown(plugins: Plugins, gpu: DeviceInfo, cpu: DeviceInfo) -> float:
    """A GPU's time over the CPU's, measured once for each pair. It is 0 for a large card, which is not measured."""
    if not (gpu.is_integrated or (gpu.memory or _SMALL_CARD) < _SMALL_CARD):
        return 0

    def seconds(info: DeviceInfo) -> float:
        from infer.placement.speed_check import seconds_per_token

        with closing(open_device(plugins, info, Settings.model_validate({}))) as device:
            return seconds_per_token(plugins, device)

    def measure(file: Path) -> None:
        file.write_text(repr(seconds(gpu) / seconds(cpu)))

    name = fingerprint(*(f"{info.backend} {info.name} {info.driver}" for info in (gpu, cpu)), cpu.id, str(core_count()))
    try:
        return float(cached_file("speeds", name, measure, "Timing devices").read_text())
    except InferError as error:
        log.warning("cannot tell whether %s is faster than the CPU, so it is taken to be: %s", gpu.name, error)
        return 0


def _warn_of_unusable_gpu(plugins: Plugins, chosen: DeviceInfo, devices: Sequence[DeviceInfo]) -> None:
    """Say what to install for the best GPU that no backend lists, unless a card is in use already."""
    if chosen.kind == "gpu" and not chosen.is_integrated:
        return
    listed = [device.name for device in devices if device.kind == "gpu"]
    advisers = [backend for backend in plugins.backends.all if isinstance(backend, GivesAdvice)]
    for gpu in installed_gpus():
        if any(map(gpu.may_be, listed)):
            return  # Those that follow are less likely to be fast.
        offers = filter(None, (backend.advice_for(gpu) for backend in advisers))
        advice = max(offers, key=lambda each: (each.priority, each.text), default=None)
        if advice:
            used = "the CPU" if chosen.kind == "cpu" else chosen.name
            log.warning("using %s, and not this machine's %s GPU. %s", used, gpu.vendor, advice.text)
            return


def _inherited_devices(backend: str) -> list[DeviceInfo] | None:
    """The devices that were found before a fork. Their driver's threads are gone, so a call to it could hang."""
    process, devices = _started_drivers.get(backend, (None, None))
    return None if process == os.getpid() else devices


def _rank(device: DeviceInfo) -> tuple[bool, bool, int, str, str]:
    return device.kind != "gpu", device.kind != "cpu", -device.priority, device.backend, device.id


def _real_devices(plugins: Plugins) -> tuple[list[DeviceInfo], list[str]]:
    """The GPUs and CPUs of all backends, and the reason why each of the other backends has none."""
    devices = []
    reasons = []
    for backend in plugins.backends.all:
        try:
            devices += [device for device in _devices_of(backend) if device.kind in ("gpu", "cpu")]
        except InferError as error:
            reasons.append(f" {backend.name}: {error}")
    return devices, reasons


def _devices_of(backend: Backend) -> list[DeviceInfo]:
    """A backend's devices. Finding none, or any failure of its driver, raises `Unavailable`."""
    inherited = _inherited_devices(backend.name)
    if inherited:
        return list(inherited)
    try:
        with fork_unsafe():
            devices = list(backend.devices())
            if any(device.is_remote for device in devices):
                _started_drivers[backend.name] = os.getpid(), devices
        if devices:
            return devices
        reason = "it finds no device"
    except InferError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
    raise Unavailable(f"the {backend.name} backend cannot be used: {reason}. See `infer doctor`.")

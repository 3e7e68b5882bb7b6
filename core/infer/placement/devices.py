"""Finds and opens the devices that the backend, `device` and `layer_split` settings name."""

from __future__ import annotations

import logging
import os

from infer.backend import Backend, Device, DeviceInfo, Unavailable
from infer.errors import InferError, UsageError, unknown
from infer.forking import USE_SPAWN, fork_unsafe
from infer.plugins import Plugins
from infer.settings import Settings, read_split

log = logging.getLogger("infer")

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
    """The best device of a backend, or the one that is wanted. `auto` takes a real GPU, else the CPU."""
    if not isinstance(backend, str) or backend != "auto":
        devices = _devices_of(plugins.backends[backend])
    else:
        devices, reasons = _real_devices(plugins)
        if not devices:
            raise Unavailable(f"no backend has a device.{''.join(reasons)} See `infer doctor`.")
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

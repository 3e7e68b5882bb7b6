"""Turns settings into the devices that a model may use, and into a request for the planner."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from infer.backend import DeviceInfo, Unavailable
from infer.errors import UsageError
from infer.placement.devices import choose_device, peers_of, processor
from infer.placement.planner import LayerStats, PlacementRequest
from infer.plugins import Plugins
from infer.settings import Settings, read_split


def named_devices(plugins: Plugins, first: DeviceInfo, settings: Settings) -> list[DeviceInfo]:
    """The devices that the user named, in layer order. Without counts, the CPU takes what is left and comes last."""
    shares = read_split(settings.layer_split) if settings.layer_split else []
    others = (choose_device(plugins, s.backend, s.device, quietly=first.kind == "software") for s in shares[1:])
    named = [first, *(each.restricted(settings) for each in others)]
    host = host_index(named)
    if host is not None and not any(share.layers for share in shares):
        named.append(named.pop(host))
    return named


def with_fallbacks(plugins: Plugins, named: Sequence[DeviceInfo], settings: Settings) -> list[DeviceInfo]:
    """The named devices, and then those that may take what does not fit on them."""
    fallbacks = peers_of(plugins, named[0]) if settings.layer_split is None and settings.device is None else []
    if has_gpu(named) and not any(each.kind == "cpu" for each in named):
        host = processor(plugins)
        if host:
            fallbacks.append(host)
        elif settings.cpu_experts:
            raise Unavailable("cpu_experts needs a backend for the processor, and none works. See `infer doctor`.")
    return [*named, *(each.restricted(settings) for each in fallbacks)]


def has_gpu(devices: Sequence[DeviceInfo]) -> bool:
    return any(each.is_remote for each in devices)


def host_index(devices: Sequence[DeviceInfo]) -> int | None:
    """The CPU's index, if it is there to help a GPU."""
    return next((index for index, each in enumerate(devices) if each.kind == "cpu" and has_gpu(devices)), None)


def settings_on(devices: Sequence[DeviceInfo], index: int, settings: Settings) -> Settings:
    """The settings to open one of the devices with."""
    if index == host_index(devices):
        return settings.model_copy(update={"memory_limit": None})
    if settings.offload == "stream" and not devices[index].is_remote:
        return settings.model_copy(update={"repack": False})
    return settings


def unused_settings(stats: LayerStats, devices: Sequence[DeviceInfo], settings: Settings) -> Iterator[str]:
    """A warning for each setting that has no effect. That is no error, since one preset may serve several models."""
    for name in ("cpu_experts", "expert_cache"):
        if getattr(settings, name) and not stats.moe_layers:
            yield f"{name} does nothing, because the model has no experts."
        elif getattr(settings, name) and not has_gpu(devices):
            yield f"{name} does nothing, because the model is not on a GPU."


def placement_request(
    stats: LayerStats, layers: range, devices: Sequence[DeviceInfo], memory: Callable[[int], int], settings: Settings
) -> PlacementRequest:
    """`memory` gives a device's bytes. It opens the device, so it is called only if there are several to compare."""
    if settings.cpu_experts and settings.expert_cache:
        raise UsageError("cpu_experts runs the experts on the CPU, and expert_cache on the device. Choose one.")
    host = host_index(devices)
    listed = read_split(settings.layer_split) if settings.layer_split else []
    has_counts = any(share.layers is not None for share in listed)
    if has_counts:
        if len(layers) != len(stats.sizes):
            raise UsageError("in stages, layer_split cannot count layers. Name only its devices.")
        shares = list(enumerate(_layer_counts(stats, [share.layers for share in listed])))
    else:
        indices = [index for index in range(len(devices)) if index != host]
        memories = list(map(memory, indices)) if len(indices) > 1 else [1]
        shares = list(zip(indices, stats.apportion(layers, memories), strict=True))
    host_takes_rest = host is not None and host < len(listed) and not has_counts
    offload = "cpu" if settings.offload == "off" and host_takes_rest else settings.offload
    if not has_gpu(devices):
        offload = "off"
    cpu_experts = settings.cpu_experts and host is not None and bool(stats.moe_layers)
    return PlacementRequest(layers, shares, has_counts, host, offload, cpu_experts, settings.expert_cache)


def _layer_counts(stats: LayerStats, given: Sequence[int | None]) -> list[int]:
    """A device without a count takes the layers that are left, and the last device also takes the output layer."""
    layers = len(stats.sizes) - 1
    named = sum(filter(None, given))
    if named > layers or (named < layers and None not in given):
        advice = "Lower the counts" if named > layers else "Leave out the last count"
        raise UsageError(f"layer_split places {named} layers, and the model has {layers}. {advice}.")
    counts = [layers - named if count is None else count for count in given]
    if 0 in counts[:-1]:
        raise UsageError(
            f"layer_split leaves a device none of the model's {layers} layers. Lower a count, or leave it out."
        )
    for end in itertools.accumulate(counts[:-1]):
        if end not in stats.split_points:
            below = max((point for point in stats.split_points if point < end), default=0)
            above = min(point for point in stats.split_points if point > end)
            raise UsageError(
                f"layer_split cuts the model after {end} layers, and layers {below} to {above - 1} share their keys. "
                f"Cut it after {f'{below} or ' if below else ''}{above}."
            )
    return [*counts[:-1], counts[-1] + 1]

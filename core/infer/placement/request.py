"""From settings to the devices that a model may use, and what the planner is asked for."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from infer.backend import DeviceInfo, Unavailable
from infer.errors import UsageError
from infer.placement.devices import choose_device, peers_of, processor
from infer.placement.planner import PlacementRequest, Tiers
from infer.plugins import Plugins
from infer.settings import Settings, read_split


def named_devices(plugins: Plugins, first: DeviceInfo, settings: Settings) -> list[DeviceInfo]:
    """In the order of their layers. Without counts the processor takes only what is left, so it comes last."""
    shares, quietly = read_split(settings.layer_split) if settings.layer_split else [], first.kind == "software"
    others = (choose_device(plugins, share.backend, share.device, quietly=quietly) for share in shares[1:])
    named = [first, *(each.restricted(settings) for each in others)]
    if (host := host_among(named)) is not None and not any(share.layers for share in shares):
        named.append(named.pop(host))
    return named


def with_helpers(plugins: Plugins, named: Sequence[DeviceInfo], settings: Settings) -> list[DeviceInfo]:
    """The named devices, and then those that may take what they have no room for."""
    helpers = peers_of(plugins, named[0]) if settings.layer_split is None and settings.device is None else []
    if any(each.is_remote for each in named) and not any(each.kind == "cpu" for each in named):
        if host := processor(plugins):
            helpers.append(host)
        elif settings.cpu_experts:
            raise Unavailable("cpu_experts needs a backend for the processor, and none works. See `infer doctor`.")
    return [*named, *(each.restricted(settings) for each in helpers)]


def host_among(devices: Sequence[DeviceInfo]) -> int | None:
    """The processor, if it is there to help a GPU."""
    is_needed = any(each.is_remote for each in devices)
    return next((number for number, each in enumerate(devices) if each.kind == "cpu" and is_needed), None)


def settings_on(devices: Sequence[DeviceInfo], number: int, settings: Settings) -> Settings:
    """Those that one of the devices is opened with."""
    if number == host_among(devices):
        return settings.model_copy(update={"memory_limit": None})
    if settings.offload == "stream" and not devices[number].is_remote:
        return settings.model_copy(update={"repack": False})
    return settings


def idle_settings(tiers: Tiers, devices: Sequence[DeviceInfo], settings: Settings) -> Iterator[str]:
    """A warning for each that does nothing. It is no error, since one preset may serve several models."""
    for name in ("cpu_experts", "expert_cache"):
        if getattr(settings, name) and not tiers.mixtures:
            yield f"{name} does nothing, because the model has no experts."
        elif getattr(settings, name) and not any(each.is_remote for each in devices):
            yield f"{name} does nothing, because the model is not on a GPU."


def placement_request(
    tiers: Tiers, span: range, devices: Sequence[DeviceInfo], room: Callable[[int], int], settings: Settings
) -> PlacementRequest:
    host, listed = host_among(devices), read_split(settings.layer_split) if settings.layer_split else []
    if settings.cpu_experts and settings.expert_cache:
        raise UsageError("cpu_experts runs the experts on the CPU, and expert_cache on the device. Choose one.")
    if by_hand := any(share.layers is not None for share in listed):
        if len(span) != len(tiers.sizes):
            raise UsageError("in stages, layer_split cannot count layers. Name only its devices.")
        shares = list(enumerate(_counts(tiers, [share.layers for share in listed])))
    else:
        numbers = [number for number in range(len(devices)) if number != host]
        rooms = list(map(room, numbers)) if len(numbers) > 1 else [1]
        shares = list(zip(numbers, tiers.apportion(span, rooms), strict=True))
    takes_the_rest = host is not None and host < len(listed) and not by_hand
    offload = "cpu" if settings.offload == "off" and takes_the_rest else settings.offload
    if not any(each.is_remote for each in devices):
        offload = "off"
    cpu_experts = settings.cpu_experts and host is not None and bool(tiers.mixtures)
    return PlacementRequest(span, shares, by_hand, host, offload, cpu_experts, settings.expert_cache)


def _counts(tiers: Tiers, given: Sequence[int | None]) -> list[int]:
    """Tiers for each device. One without a count takes the layers that are left, and the last takes the head."""
    layers, named = len(tiers.sizes) - 1, sum(filter(None, given))
    if named > layers or (named < layers and None not in given):
        advice = "Lower the counts" if named > layers else "Leave out the last count"
        raise UsageError(f"layer_split places {named} layers, and the model has {layers}. {advice}.")
    counts = [layers - named if count is None else count for count in given]
    if 0 in counts[:-1]:
        raise UsageError(
            f"layer_split leaves a device none of the model's {layers} layers. Lower a count, or leave it out."
        )
    for end in itertools.accumulate(counts[:-1]):
        if end not in tiers.cuts:
            below, above = max([0, *(c for c in tiers.cuts if c < end)]), min(c for c in tiers.cuts if c > end)
            raise UsageError(
                f"layer_split cuts the model after {end} layers, and layers {below} to {above - 1} share their keys. "
                f"Cut it after {f'{below} or ' if below else ''}{above}."
            )
    return [*counts[:-1], counts[-1] + 1]

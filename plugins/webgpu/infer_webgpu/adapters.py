"""Finding WebGPU's adapters, and describing them without opening any."""

from __future__ import annotations

import re
from typing import Any

from infer.backend import DeviceInfo, Limits
from infer.gpu import LARGEST_BINDING, WATCHDOG_WORK, Feature
from infer.host import memory_size
from infer_webgpu.library import Handle, Instance

_NVIDIA = 0x10DE


def adapters(instance: Instance) -> list[tuple[DeviceInfo, Handle]]:
    ffi = instance.ffi
    # Each call enumerates afresh, so the list has more room than any machine has adapters, and is filled in one.
    found = ffi.new("WGPUAdapter[1024]")
    count = instance.lib.wgpuInstanceEnumerateAdapters(instance.handle, ffi.NULL, found)
    handles = [instance.own("Adapter", handle) for handle in found[0:count]]
    return [(_describe(instance, handle, index), handle) for index, handle in enumerate(handles)]


def limits_of(instance: Instance, adapter: Handle) -> Any:
    limits = instance.struct("Limits")
    instance.lib.wgpuAdapterGetLimits(adapter, limits)
    return limits


def fixed_subgroup(name: str, vendor: int, least: int, most: int) -> int:
    """The size of every subgroup of every kernel, or 0 if there is no such size.

    WebGPU cannot ask for one, and AMD's and Intel's compilers choose it kernel by kernel, so no trial would settle it.
    The library may leave the adapter's range blank: then only devices that are built with one width count. Whatever
    this says is checked when the device is opened.
    """
    if least == most != 0:
        return least
    if vendor == _NVIDIA or re.match(r"Apple [AM]\d", name):
        return 32
    vector = re.fullmatch(r"llvmpipe .*\b(128|256|512) bits\)", name)
    return int(vector[1]) // 32 if vector else 0


def usable_memory(api: str) -> int | None:
    """What a GPU may have of the host's memory. Metal aborts work that outgrows its working set of about two thirds."""
    total = memory_size()
    return total * 2 // 3 if total and api == "Metal" else total


def _describe(instance: Instance, adapter: Handle, index: int) -> DeviceInfo:
    lib = instance.lib
    about = instance.struct("AdapterInfo")
    limits = limits_of(instance, adapter)
    lib.wgpuAdapterGetInfo(adapter, about)
    name = instance.text(about.device)
    version = instance.text(about.description)
    lib.wgpuAdapterInfoFreeMembers(about[0])

    api = instance.ffi.string(instance.ffi.cast("WGPUBackendType", about.backendType)).partition("_")[2]
    software = about.adapterType == lib.WGPUAdapterType_CPU
    integrated = about.adapterType == lib.WGPUAdapterType_IntegratedGPU
    discrete = about.adapterType == lib.WGPUAdapterType_DiscreteGPU
    subgroup = 0
    if lib.wgpuAdapterHasFeature(adapter, lib.WGPUNativeFeature_Subgroup):
        subgroup = fixed_subgroup(name, about.vendorID, about.subgroupMinSize, about.subgroupMaxSize)
    features = {Feature.SUBGROUPS} if subgroup else set()
    if api != "Metal":  # It has no packed dot product, so there one is spelled out in shifts and products.
        features.add(Feature.INT8_DOT)
    return DeviceInfo(
        backend="webgpu",
        id=str(index),
        name=name,
        kind="software" if software else "gpu",
        features=frozenset(features),
        memory=usable_memory(api) if software or integrated else None,  # WebGPU does not tell how much a card has.
        # Windows lists a GPU twice, and its shader compiler for Direct3D is the weaker.
        priority=100 + 20 * discrete + 10 * integrated + (api != "D3D12"),
        driver=f"{version} on {api}" if version else api,
        limits=Limits(
            binding=min(limits.maxStorageBufferBindingSize, limits.maxBufferSize, LARGEST_BINDING) // 16 * 16,
            bindings=limits.maxStorageBuffersPerShaderStage - software,  # One may go to the alarm for loops cut short.
            groups=limits.maxComputeWorkgroupsPerDimension,
            workgroup=min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX),
            shared=limits.maxComputeWorkgroupStorageSize,
            work=WATCHDOG_WORK,
        ),
        subgroup=subgroup,
        is_integrated=integrated,
    )

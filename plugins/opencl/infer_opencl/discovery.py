"""Finds the devices of every installed driver, and says what each can do. It creates no context."""

from __future__ import annotations

import re

import pyopencl as cl

from infer.backend import DeviceInfo, Limits, Unavailable
from infer.gpu import LARGEST_BINDING, WATCHDOG_WORK, Feature

INTEL = 0x8086
NVIDIA = 0x10DE
INTEL_SUBGROUP = 16
"""The one size that all of Intel's devices can be held to. No other vendor lets a kernel choose."""
LARGEST_WORKGROUP = 256
"""Devices allow more, but only to kernels with few registers, and which those are shows only after compiling."""


def find_devices() -> dict[str, cl.Device]:
    """The usable devices by id, or `Unavailable`. One broken driver hides no other."""
    found = []
    reasons = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # This is how the loader says that there are none.
        platforms = []
    for platform in platforms:
        try:
            for device in platform.get_devices():
                reason = _why_unusable(device)
                if reason:
                    reasons.append(f"{device.name.strip()} {reason}")
                else:
                    found.append(device)
        except cl.Error as error:
            reasons.append(str(error))
    if not found:
        why = "; ".join(reasons) or ("its drivers list none" if platforms else "no driver is installed")
        raise Unavailable(
            f"OpenCL has no usable device: {why}. Install the OpenCL driver of your GPU's maker, or "
            "pocl-opencl-icd to try it without a GPU."
        )
    return {str(number): device for number, device in enumerate(found)}


def describe(device: cl.Device, id: str) -> DeviceInfo:
    # A simulator claims every type, and Mesa's driver for processors may call itself a GPU.
    types = device.type & (cl.device_type.GPU | cl.device_type.CPU)
    is_gpu = types == cl.device_type.GPU and "llvmpipe" not in device.name
    features = _features(device)
    return DeviceInfo(
        backend="opencl",
        id=id,
        name=device.name.strip(),
        kind="gpu" if is_gpu else "software",
        features=features,
        memory=device.global_mem_size,
        priority=0 if not is_gpu else 30 if device.host_unified_memory else 60,
        driver=f"{device.platform.name.strip()} {device.driver_version.strip()}",
        limits=Limits(
            binding=min(device.max_mem_alloc_size // 256 * 256, LARGEST_BINDING),
            bindings=device.max_parameter_size // (device.address_bits // 8),
            groups=65535,  # No query tells, and this is the least that the hardware underneath allows.
            workgroup=min(device.max_work_group_size, device.max_work_item_sizes[0], LARGEST_WORKGROUP),
            # NVIDIA's compiler takes a few bytes of it for itself.
            shared=device.local_mem_size - (256 if device.vendor_id == NVIDIA else 0),
            work=WATCHDOG_WORK if is_gpu else Limits.work,
        ),
        subgroup=INTEL_SUBGROUP if Feature.SUBGROUPS in features else 0,
        # Intel counts execution units, of which a core has eight or sixteen.
        cores=device.max_compute_units // (8 if device.vendor_id == INTEL else 1) if is_gpu else 0,
        is_integrated=is_gpu and bool(device.host_unified_memory),
    )


def _features(device: cl.Device) -> frozenset[str]:
    extensions = set(device.extensions.split())
    features = set()
    if device.vendor_id == INTEL and {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= extensions:
        features.add(Feature.SUBGROUPS)
    if "cl_khr_integer_dot_product" in extensions and _version(device.version) >= (3, 0):
        features.add(Feature.INT8_DOT)
    return frozenset(features)


def _why_unusable(device: cl.Device) -> str | None:
    if _version(device.version) < (1, 2):
        return "is older than OpenCL 1.2"
    if not device.available:
        return "is not available"
    if device.type & cl.device_type.CUSTOM or not device.compiler_available:
        return "has no compiler"
    if not device.endian_little:
        return "is big-endian"
    if device.platform.name == "Apple" and device.type & cl.device_type.CPU:
        return "runs barriers only in workgroups of one"
    return None


def _version(text: str) -> tuple[int, int]:
    numbers = re.match(r"OpenCL (\d+)\.(\d+)", text)
    return (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)

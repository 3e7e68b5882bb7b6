"""Calls into Vulkan, with its result codes as errors.

The `vulkan` package supplies the constants and the structs. Its functions are passed over for the C ones behind them,
which cost far less to call. A struct keeps alive what it points to, but one that is copied into an array or into
another struct does not: the original must be held until the call returns.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import vulkan as vk

from infer.backend import DeviceLost
from infer.buffers import OutOfMemory
from infer.errors import InferError

ffi = vk.ffi
lib = vk.lib
NULL = ffi.NULL
Handle: TypeAlias = Any

_SHORTAGES = (vk.VK_ERROR_OUT_OF_HOST_MEMORY, vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, vk.VK_ERROR_TOO_MANY_OBJECTS)


class VulkanError(InferError):
    """A call failed, for a reason other than memory or the loss of the device."""


def check(result: int) -> None:
    if result >= 0:
        return
    if result == vk.VK_ERROR_DEVICE_LOST:
        raise DeviceLost(
            "the Vulkan device was lost: it was reset or removed. Load the model again. If that keeps happening, "
            "lower prefill_chunk or update the driver."
        )
    name = vk.exception_codes[result].__name__ if result in vk.exception_codes else f"error {result}"
    if result in _SHORTAGES:
        raise OutOfMemory(f"out of memory: Vulkan reports {name}. Use a smaller model, context or prefill_chunk.")
    raise VulkanError(f"the Vulkan driver reports {name}")


def create(kind: str, owner: Handle, description: Any) -> Handle:
    """`vkCreate<kind>`, for the object that a struct describes."""
    handle = ffi.new(f"Vk{kind} *")
    check(getattr(lib, f"vkCreate{kind}")(owner, ffi.addressof(description), NULL, handle))
    return handle[0]


def listed(function: Any, kind: str, *arguments: Any, blank: Any = None) -> list[Any]:
    """What a function enumerates, when asked first for the count. Structs with an `sType` start as `blank`."""
    count = ffi.new("uint32_t *")
    check(function(*arguments, count, NULL) or 0)
    items = [ffi.new(f"{kind} *", blank) for _ in range(count[0])]
    array = ffi.new(f"{kind}[]", [item[0] for item in items])
    check(function(*arguments, count, array) or 0)
    for item, filled in zip(items, array, strict=True):
        item[0] = filled  # An element of an array would not outlive the array.
    return [item[0] for item in items[: count[0]]]


def chain(head: Any, structs: Iterable[Any]) -> Any:
    """A pointer to `head`, with the structs linked behind it. The caller keeps them alive."""
    last = head
    for struct in structs:
        last.pNext = ffi.addressof(struct)
        last = struct
    last.pNext = NULL
    return ffi.addressof(head)


def text(characters: Any) -> str:
    return str(ffi.string(characters), errors="replace")

"""What is made of a device's claims, by what is known of its maker and its driver. It needs no Vulkan library."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from infer.gpu import Feature

Tile = tuple[int, int, int]

_INTEL = 0x8086
# These are values of VkDriverId.
_AMD_OWN_DRIVERS = (1, 2)
_INTEL_ON_WINDOWS = 5
_MOLTEN_VK = 14

_TILE_SIDES = (8, 16)
_TILE_DEPTHS = (8, 16, 32)


@dataclass(frozen=True)
class Claims:
    """What a physical device says about itself, beyond its features and limits."""

    vendor_id: int
    driver_id: int
    """Its `VkDriverId`, or 0 if it does not say."""
    is_discrete: bool = False
    is_integrated: bool = False
    min_subgroup: int = 0
    accelerates_dot: bool = False
    """Its `integerDotProduct4x8BitPackedSignedAccelerated`."""
    accelerates_mixed_dot: bool = False
    """Its `integerDotProduct4x8BitPackedMixedSignednessAccelerated`."""

    @property
    def is_on_metal(self) -> bool:
        """Whether it is MoltenVK, which makes an unoptimised call of each operation that must not be contracted."""
        return self.driver_id == _MOLTEN_VK

    @property
    def priority(self) -> int:
        """Vulkan ranks above WebGPU, except on Metal, which WebGPU drives without a second translation."""
        if self.is_on_metal:
            return 115 if self.is_discrete else 105
        if self.is_discrete:
            return 250
        return 220 if self.is_integrated else 200

    @property
    def slow_features(self) -> set[str]:
        """The features that a GPU may list although kernels are faster without them."""
        slow = set()
        if not self.accelerates_dot:
            slow.add(Feature.INT8_DOT)
        if not self._has_fast_matrices:
            slow.add(Feature.MATRIX)
        return slow

    @property
    def _has_fast_matrices(self) -> bool:
        if self.driver_id in _AMD_OWN_DRIVERS:
            # They list matrices on every card. RDNA 3 brought both matrix units and the dot product of mixed signs.
            return self.accelerates_mixed_dot
        if self.vendor_id == _INTEL:
            # Before Xe2, whose subgroups have 16 lanes or more, only integrated GPUs on Windows gain from them.
            return self.min_subgroup >= 16 or (self.is_integrated and self.driver_id == _INTEL_ON_WINDOWS)
        return True


def best_tile(shapes: Iterable[Tile]) -> Tile | None:
    """Of a device's (m, n, k), the largest that the kernels take, with a depth of 16 if there is a choice."""
    usable = [(m, n, k) for m, n, k in shapes if m in _TILE_SIDES and n in _TILE_SIDES and k in _TILE_DEPTHS]
    return max(usable, key=lambda tile: (tile[:2], tile[2] == 16, tile[2]), default=None)

"""What is made of the claims of Vulkan's drivers. A software device is made to describe itself as each card does."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from devices import require
from infer.gpu import Feature
from infer.lang import Element, Kernel
from infer.settings import Settings
from infer_vulkan.backend import VulkanBackend, find_adapters

INTEGRATED, DISCRETE = 1, 2
APPLE, AMD, INTEL, NVIDIA = 0x106B, 0x1002, 0x8086, 0x10DE
AMD_OWN, RADV, NVIDIA_OWN, ANV, MOLTEN_VK = 1, 3, 4, 6, 14
WEBGPU_INTEGRATED, OPENCL_DISCRETE = 111, 60
NO_CONTRACTION = "42"


@pytest.fixture
def pretend(monkeypatch):
    """Makes the Vulkan device a card of some maker and driver, and gives its description."""
    info = require("vulkan")
    import vulkan as vk

    from infer_vulkan import adapter

    with ExitStack() as cleanup:
        if not find_adapters(cleanup)[int(info.id)]._has("VK_KHR_cooperative_matrix"):
            pytest.skip(f"{info.name} has no cooperative matrices to make claims about")
    start, query, listed = adapter.Adapter.__init__, adapter.Adapter._query, adapter.listed

    def pretend(vendor, driver, kind=DISCRETE, dot=True, mixed_dot=True, lanes=32, tiles=((16, 16, 16),)):
        claims = {
            "driverID": driver,
            "integerDotProduct4x8BitPackedSignedAccelerated": dot,
            "integerDotProduct4x8BitPackedMixedSignednessAccelerated": mixed_dot,
            "minSubgroupSize": lanes,
            "maxSubgroupSize": 32,
            "requiredSubgroupSizeStages": vk.VK_SHADER_STAGE_COMPUTE_BIT,
        }

        def started(self, *arguments):
            start(self, *arguments)
            self.properties.vendorID = vendor
            self.properties.deviceType = kind

        def queried(self, struct):
            query(self, struct)
            for name in claims.keys() & dir(struct):
                setattr(struct, name, claims[name])
            return struct

        def with_tiles(function, type, *arguments, **options):
            if type != "VkCooperativeMatrixPropertiesKHR":
                return listed(function, type, *arguments, **options)
            types = {"AType": 0, "BType": 0, "CType": 1, "ResultType": 1, "scope": 3, "saturatingAccumulation": 0}
            return [SimpleNamespace(MSize=m, NSize=n, KSize=k, **types) for m, n, k in tiles]

        monkeypatch.setattr(adapter.Adapter, "__init__", started)
        monkeypatch.setattr(adapter.Adapter, "_query", queried)
        monkeypatch.setattr(adapter, "listed", with_tiles)
        return VulkanBackend().devices()[int(info.id)]

    return pretend


@pytest.mark.parametrize(
    ("driver", "deterministic", "decorated"), [(MOLTEN_VK, False, 0), (MOLTEN_VK, True, 2), (NVIDIA_OWN, False, 2)]
)
def test_moltenvk_is_forbidden_to_contract_only_under_deterministic(pretend, driver, deterministic, decorated):
    k = Kernel("multiply_add")
    x = k.buffer("x", Element.F32, writable=True)
    x[0] = x[0] * x[1] + x[2]
    with closing(VulkanBackend().open(pretend(APPLE, driver), Settings(deterministic=deterministic))) as device:
        instructions = map(str.split, device.driver.listing(device.driver.source(k)).splitlines())
    assert sum(words[0] == "OpDecorate" and words[2] == NO_CONTRACTION for words in instructions) == decorated


def test_on_a_mac_vulkan_ranks_between_webgpu_and_opencl(pretend):
    assert OPENCL_DISCRETE < pretend(APPLE, MOLTEN_VK, INTEGRATED).priority < WEBGPU_INTEGRATED
    assert pretend(AMD, RADV, INTEGRATED).priority > WEBGPU_INTEGRATED


def test_a_dot_product_that_is_not_accelerated_is_not_used(pretend):
    assert Feature.INT8_DOT not in pretend(APPLE, MOLTEN_VK, dot=False).features
    assert Feature.INT8_DOT in pretend(NVIDIA, NVIDIA_OWN).features


@pytest.mark.parametrize(
    ("card", "is_used"),
    [
        pytest.param({"vendor": AMD, "driver": AMD_OWN, "mixed_dot": False}, False, id="RX 6800"),
        pytest.param({"vendor": AMD, "driver": AMD_OWN}, True, id="RX 7900"),
        pytest.param({"vendor": INTEL, "driver": ANV, "lanes": 8}, False, id="Arc A770"),
        pytest.param({"vendor": INTEL, "driver": ANV, "lanes": 16}, True, id="Arc B580"),
    ],
)
def test_matrices_that_are_listed_but_slow_are_not_used(pretend, card, is_used):
    assert (Feature.MATRIX in pretend(**card).features) == is_used


@pytest.mark.parametrize(
    ("tiles", "chosen"),
    [
        ([(64, 16, 16), (64, 64, 16)], None),
        ([(64, 16, 16), (16, 8, 16), (16, 16, 32), (16, 16, 16)], (16, 16, 16)),
        ([(64, 16, 16), (16, 16, 32)], (16, 16, 32)),
    ],
)
def test_a_tile_that_the_kernels_cannot_take_is_refused(pretend, tiles, chosen):
    info = pretend(NVIDIA, NVIDIA_OWN, tiles=tiles)
    assert (info.tile, Feature.MATRIX in info.features) == (chosen, chosen is not None)

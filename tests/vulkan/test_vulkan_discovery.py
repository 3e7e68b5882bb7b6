import pytest

from infer.gpu import LARGEST_BINDING, Feature

DEVICES = """
from infer.backend import Unavailable
from infer_vulkan.backend import VulkanBackend

try:
    VulkanBackend().devices()
except Unavailable as error:
    print(error)
"""
NO_LOADER = """
class Finder:
    def find_spec(self, name, *rest):
        if name == "vulkan":
            raise OSError("Cannot find Vulkan SDK version.")

sys.meta_path.insert(0, Finder())
"""


def test_a_device_is_described(info):
    assert info.kind in ("gpu", "software") and 200 <= info.priority < 300
    assert info.name and info.driver and info.memory
    assert 2**27 <= info.limits.binding <= LARGEST_BINDING
    assert (Feature.SUBGROUPS in info.features, Feature.MATRIX in info.features) == (
        bool(info.subgroup),
        bool(info.tile),
    )


def test_listing_devices_is_quiet(info, python):
    result = python(DEVICES)
    assert result.stdout + result.stderr == ""


def test_the_plugin_loads_without_the_library(python):
    python("import infer_vulkan; infer_vulkan.infer_backends(); assert 'vulkan' not in sys.modules")


@pytest.mark.parametrize(
    ("prelude", "advice"),
    [("sys.modules['vulkan'] = None", "infer-framework[vulkan]"), (NO_LOADER, "no Vulkan loader")],
    ids=["package", "loader"],
)
def test_what_is_missing_is_named(python, prelude, advice):
    assert advice in python(prelude + DEVICES).stdout


def test_a_loader_with_no_driver_says_how_to_get_one(info, python, tmp_path):
    nothing = str(tmp_path / "nothing.json")
    result = python(DEVICES, VK_ICD_FILENAMES=nothing, VK_DRIVER_FILES=nothing)
    assert "Install the GPU's Vulkan driver" in result.stdout
    assert result.stderr == ""


def test_portability_drivers_are_asked_for(info, monkeypatch):
    from infer_vulkan import adapter

    if "VK_KHR_portability_enumeration" not in adapter._extensions(adapter.lib.vkEnumerateInstanceExtensionProperties):
        pytest.skip("this loader lists every driver unasked")
    asked, describe = {}, adapter.vk.VkInstanceCreateInfo
    monkeypatch.setattr(adapter.vk, "VkInstanceCreateInfo", lambda **fields: asked.update(fields) or describe(**fields))
    assert adapter.Instance().adapters()
    assert (asked["flags"], asked["ppEnabledExtensionNames"]) == (1, ["VK_KHR_portability_enumeration"])

"""Whole models under the validation layer, on the device as it is and as other devices are."""

import pytest

from devices import missing

LAYER = "VK_LAYER_KHRONOS_validation"

MODEL = """
import infer
from backends import logits_in_steps
from oracle_cases import MODELS, assert_close, expected

want = expected("llama")
with infer.load(MODELS / "llama/model.gguf", "vulkan") as model:
    assert_close(logits_in_steps(model, want["input_ids"].tolist(), first=45), want["logits"], "default")
"""
DEVICE = """
from devices import require

info = require("vulkan")
"""
PLAIN_1_1 = """
from infer_vulkan import adapter

adapter.V1_3, adapter.Adapter._has = adapter.V1_1, lambda self, extension: False
"""
NO_MATRICES = """
from infer_vulkan import adapter

del adapter._SWITCHES["VK_KHR_cooperative_matrix"]
"""
NO_BARRIERS = """
from infer_vulkan import queue

queue.Barrier.record = lambda self, commands: None
"""
OPEN = """
from infer_vulkan.backend import VulkanBackend

driver = VulkanBackend().connect(info)
memory = driver.allocate(16)
memory.write(memory.read(16))
memory.read(16)
"""


@pytest.fixture(scope="module")
def validated(info, python):
    """Runs a script, and gives the layer's messages."""
    import vulkan as vk

    layers = {layer.layerName: layer.specVersion for layer in vk.vkEnumerateInstanceLayerProperties()}
    if LAYER not in layers:
        missing("the validation layer is not installed (vulkan-validationlayers)")
    # An old layer objects to the very mention of cooperative matrices, and has another switch for synchronisation.
    prelude = NO_MATRICES if layers[LAYER] < vk.VK_MAKE_VERSION(1, 3, 255) else ""
    switch = {"VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"}
    if layers[LAYER] >= vk.VK_MAKE_VERSION(1, 4, 0):
        switch = {"VK_LAYER_VALIDATE_SYNC": "1", "VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1"}

    def validated(script, **environment):
        return python(prelude + script, VK_INSTANCE_LAYERS=LAYER, **switch, **environment).stdout

    return validated


def test_the_layer_objects_to_a_missing_barrier(validated):
    assert "SYNC-HAZARD" in validated(NO_BARRIERS + DEVICE + OPEN)


@pytest.mark.parametrize("size", [pytest.param(4, marks=pytest.mark.thorough), 8, 16])
def test_a_model_is_right_and_draws_no_message_at_each_subgroup_size(validated, info, size):
    adjustable = info.driver.startswith("llvmpipe")
    if not adjustable and size != 8:
        pytest.skip("only lavapipe can be told its subgroup size, so one run is enough")
    script = f"{DEVICE}\nassert info.subgroup == {size if adjustable else info.subgroup}, info\n{MODEL}"
    assert validated(script, LP_NATIVE_VECTOR_WIDTH=str(32 * size)) == ""


def test_vulkan_1_1_with_no_optional_feature_is_enough(validated):
    assert validated(f"{PLAIN_1_1}{DEVICE}\nassert not info.features, info\n{MODEL}") == ""

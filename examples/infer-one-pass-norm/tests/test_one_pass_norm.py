import pytest


@pytest.mark.conformance(subjects=["rms_norm"])
def test_conformance(conformance_cell):
    assert conformance_cell.status != "fail", conformance_cell.detail
    is_gpu = conformance_cell.backend in ("cuda", "vulkan", "webgpu", "opencl")
    assert ("one-pass norm" in conformance_cell.detail.split("; ")) == is_gpu

import pytest

from devices import GPU_BACKENDS, usable


@pytest.fixture(params=GPU_BACKENDS)
def gpu(request):
    """The name of each GPU backend in turn."""
    with usable(request.param):
        yield request.param


@pytest.fixture
def vulkan():
    """For what the core does alike on every GPU backend."""
    with usable("vulkan"):
        yield "vulkan"

import pytest

from devices import require
from infer.gpu import Dispatch


@pytest.fixture
def info():
    return require("opencl")


@pytest.fixture
def cl(info):
    import pyopencl

    return pyopencl


@pytest.fixture
def open_driver(info):
    """Opens drivers, which are closed after the test."""
    from infer_opencl.driver import OpenClDriver

    opened = []

    def open_driver(device=info):
        opened.append(OpenClDriver(device))
        return opened[-1]

    yield open_driver
    for driver in opened:
        driver.close()


@pytest.fixture
def driver(open_driver):
    return open_driver()


@pytest.fixture
def run(driver):
    """Runs a kernel on arrays, and gives them back as it left them."""

    def run(kernel, *arrays, groups=(1, 1, 1), prelude=""):
        [pipeline] = driver.compile([(kernel, prelude + driver.source(kernel))])
        memories = [driver.allocate(-(-array.nbytes // 16) * 16) for array in arrays]
        for memory, array in zip(memories, arrays, strict=True):
            memory.write(array)
        driver.record([Dispatch(pipeline, memories, groups)])()
        return [m.read(a.nbytes).view(a.dtype).reshape(a.shape) for m, a in zip(memories, arrays, strict=True)]

    return run

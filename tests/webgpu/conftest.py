import numpy as np
import pytest

from devices import require
from infer.gpu import Dispatch
from infer_webgpu.driver import WebGpuDriver


@pytest.fixture(scope="session")
def info():
    return require("webgpu")


@pytest.fixture
def driver(info):
    driver = WebGpuDriver(info)
    yield driver
    driver.close()


@pytest.fixture
def upload(driver):
    def upload(array):
        memory = driver.allocate(-(-array.nbytes // 16) * 16)
        memory.write(np.ascontiguousarray(array))
        return memory

    return upload


@pytest.fixture
def run(driver, upload):
    """Runs a kernel on arrays, and gives back what they then hold."""

    def run(kernel, *arrays, groups=(1, 1, 1), dialect=driver):
        memories = [upload(array) for array in arrays]
        (pipeline,) = driver.compile([(kernel, dialect.source(kernel))])
        driver.record([Dispatch(pipeline, memories, groups)])()
        return [m.read(a.nbytes).view(a.dtype).reshape(a.shape) for m, a in zip(memories, arrays, strict=True)]

    return run

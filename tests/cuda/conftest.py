import numpy as np
import pytest

from cuda_shim import EmulatedBackend
from devices import missing
from infer.backend import Unavailable
from infer.gpu import Dispatch
from infer_cuda.backend import CudaBackend


def best_device(backend):
    try:
        return backend.devices()[0]
    except Unavailable as error:
        return missing(f"cuda: {error}")


@pytest.fixture
def emulate():
    """Gives a driver on a new emulated card, and the card."""
    drivers = []

    def connect(**card):
        backend = EmulatedBackend(**card)
        drivers.append(backend.connect(best_device(backend)))
        return drivers[-1], backend.runtime

    yield connect
    for driver in drivers:
        driver.close()


@pytest.fixture(scope="session")
def backend():
    """A real card with tensor cores where there is one, which also checks the inline PTX. Else the shim."""
    try:
        if CudaBackend().devices()[0].tile:
            return CudaBackend()
    except Unavailable:
        pass
    return EmulatedBackend()


@pytest.fixture
def info(backend):
    return best_device(backend)


@pytest.fixture
def driver(backend, info):
    driver = backend.connect(info)
    yield driver
    driver.close()


@pytest.fixture(scope="session")
def nvrtc():
    try:
        return CudaBackend().nvrtc
    except Unavailable as error:
        return missing(str(error))


@pytest.fixture(scope="session")
def run():
    def run(driver, kernel, *arrays, groups=(1, 1, 1)):
        """Run a kernel on copies of the arrays, and give back what became of the last."""
        memories = [driver.allocate(-(-array.nbytes // 16) * 16) for array in arrays]
        for memory, array in zip(memories, arrays, strict=True):
            memory.write(np.ascontiguousarray(array))
        [pipeline] = driver.compile([(kernel, driver.source(kernel))])
        driver.record([Dispatch(pipeline, memories, groups)])()
        return memories[-1].read(arrays[-1].nbytes).view(arrays[-1].dtype).reshape(arrays[-1].shape)

    return run

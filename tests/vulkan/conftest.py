import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from devices import missing, require
from infer.gpu import Dispatch
from infer_vulkan.backend import find_adapters


@pytest.fixture(scope="session")
def info():
    return require("vulkan")


@pytest.fixture(scope="session")
def adapter(info):
    with ExitStack() as cleanup:
        yield find_adapters(cleanup)[int(info.id)]


@pytest.fixture(scope="session")
def open_driver(adapter, info):
    from infer_vulkan.driver import VulkanDriver

    return lambda info=info: VulkanDriver(adapter, info)


@pytest.fixture
def driver(open_driver):
    driver = open_driver()
    yield driver
    driver.close()


@pytest.fixture(scope="session")
def needs(info):
    def needs(feature):
        if feature not in info.features:
            pytest.skip(f"{info.name} with {info.driver} lacks {feature}")

    return needs


@pytest.fixture(scope="session")
def validate():
    """Checks a module against the rules of Vulkan 1.1."""

    def validate(code):
        if not shutil.which("spirv-val"):
            missing("spirv-val is not installed (spirv-tools)")
        result = subprocess.run(["spirv-val", "--target-env", "vulkan1.1", "-"], input=code, capture_output=True)
        if b"Invalid capability operand: 6022" in result.stderr:
            pytest.skip("this spirv-val is older than cooperative matrices")
        assert result.returncode == 0, result.stderr.decode()

    return validate


@pytest.fixture
def run(driver):
    """Runs a kernel on arrays, and gives back what they then hold."""

    def run(kernel, *arrays, groups=(1, 1, 1), code=None):
        memories = [driver.allocate(-(-array.nbytes // 16) * 16) for array in arrays]
        for memory, array in zip(memories, arrays, strict=True):
            memory.write(np.ascontiguousarray(array))
        (pipeline,) = driver.compile([(kernel, code or driver.source(kernel))])
        driver.record([Dispatch(pipeline, memories, groups)])()
        return [m.read(a.nbytes).view(a.dtype).reshape(a.shape) for m, a in zip(memories, arrays, strict=True)]

    return run


@pytest.fixture(scope="session")
def python():
    """Runs a script in a process of its own, since the loader and the driver read their environment only once."""

    def python(script, *arguments, **environment):
        support = str(Path(__file__).parents[1] / "support")
        command = [sys.executable, "-c", f"import sys; sys.path.append({support!r})\n{script}", *arguments]
        result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return python

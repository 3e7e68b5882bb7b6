"""Which backends a test can use. A missing one is a skip on a user's machine, and a failure in CI."""

import contextlib
import functools
import os

import pytest

from infer.backend import Unavailable
from infer.placement.devices import choose_device
from infer.plugins import Plugins


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@functools.cache
def require(backend):
    """The backend's best device."""
    try:
        return choose_device(Plugins(), backend, None)
    except Unavailable as error:
        return missing(f"{backend}: {error}")


GPU_BACKENDS = ["vulkan", "webgpu", "opencl", "cuda"]


def usually_on(*backends):
    """For a test that takes the `gpu` fixture. The other backends get it only with --thorough."""
    each = [pytest.param(name, marks=() if name in backends else pytest.mark.thorough) for name in GPU_BACKENDS]
    return pytest.mark.parametrize("gpu", each, indirect=True)


@contextlib.contextmanager
def usable(backend):
    """Inside, the backend has a device. With no card, that of `cuda` is emulated."""
    with contextlib.ExitStack() as stack:
        try:
            device = choose_device(Plugins(), backend, None)
        except Unavailable as error:
            if backend != "cuda":
                missing(f"{backend}: {error}")
            from cuda_shim import emulated_cuda

            stack.enter_context(emulated_cuda())
            device = require.__wrapped__(backend)
        yield device

"""Which backends a test can use. A missing one is a skip on a user's machine, and a failure in CI."""

import functools
import os

import pytest

from infer.backend import Unavailable
from infer.loading import choose_device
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

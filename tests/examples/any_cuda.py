"""A pytest plugin for the examples' own test runs: with no card, `cuda` is emulated."""

import pytest

from devices import usable


@pytest.fixture(scope="session", autouse=True)
def cuda_device():
    with usable("cuda"):
        yield

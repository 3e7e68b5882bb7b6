import os
import zlib

import pytest

from devices import GPU_BACKENDS


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache of kernels and tokenizers for the whole run. Set INFER_CACHE_DIR to keep it between runs."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("INFER_CACHE_DIR"):
            patch.setenv("INFER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


EVERYWHERE = ("F16", "Q4_K", "Q1_0")
"""Formats whose cells run on every GPU backend in a usual run."""


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run what takes too long on software drivers")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        left_out = {item for item in items if item.get_closest_marker("thorough") or is_another_backends_turn(item)}
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=list(left_out))


def is_another_backends_turn(item):
    """The GPU backends share their kernels, so they take turns at the cells of formats, caches and architectures."""
    values = item.callspec.params if hasattr(item, "callspec") else {}
    backend, (kind, _, name) = values.get("conformance_backend"), values.get("conformance_subject", "").partition("/")
    is_format = kind in ("matmul", "embed") and name.isupper() and name not in EVERYWHERE
    shared = kind == "arch" or is_format or (kind == "attention" and name in ("q8", "q4"))
    return shared and backend in GPU_BACKENDS and backend != GPU_BACKENDS[zlib.crc32(name.encode()) % len(GPU_BACKENDS)]

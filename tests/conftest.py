import os
import zlib

import pytest
from hypothesis import settings

from devices import GPU_BACKENDS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache of kernels and tokenizers for the whole run. Set INFER_CACHE_DIR to keep it between runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INFER_CONFIG_DIR", str(tmp_path_factory.mktemp("config")))
        if not os.environ.get("INFER_CACHE_DIR"):
            run = tmp_path_factory.getbasetemp()
            patch.setenv("INFER_CACHE_DIR", str((run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "cache"))
        yield


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run what takes too long on software drivers")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        left_out = {item for item in items if item.get_closest_marker("thorough") or not is_usual_cell(item)}
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=list(left_out))


def is_usual_cell(item):
    """The GPU backends share their kernels, so they take turns at the cells that are slow to compile.

    Their architectures are tried by the oracle's cases instead.
    """
    values = item.callspec.params if hasattr(item, "callspec") else {}
    backend, subject = values.get("conformance_backend"), values.get("conformance_subject", "")
    kind, _, name = subject.partition("/")
    if backend not in GPU_BACKENDS or kind not in ("arch", "attention", "matmul", "embed", "experts"):
        return True
    if subject in ("matmul/Q4_K", "matmul/Q2_0"):
        return True
    # A product costs half as much on OpenCL and CUDA, and attention far more on OpenCL.
    quick = ["vulkan", "webgpu", "cuda"] if kind == "attention" else [*GPU_BACKENDS, "opencl", "cuda"]
    return kind != "arch" and backend == quick[zlib.crc32((name or kind).encode()) % len(quick)]

import os

import pytest
from hypothesis import settings

from usual_cells import is_usual_cell

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache of kernels and tokenizers for the whole run. Set INFER_CACHE_DIR to keep it between runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INFER_CONFIG_DIR", str(tmp_path_factory.mktemp("config")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        if not os.environ.get("INFER_CACHE_DIR"):
            run = tmp_path_factory.getbasetemp()
            patch.setenv("INFER_CACHE_DIR", str((run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "cache"))
        yield


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run what takes too long on software drivers")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        left_out = {item for item in items if is_thorough(item)}
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=list(left_out))


def is_thorough(item):
    if item.get_closest_marker("thorough"):
        return True
    values = item.callspec.params if hasattr(item, "callspec") else {}
    return not is_usual_cell(values.get("conformance_backend"), values.get("conformance_subject", ""))

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache of kernels and tokenizers for the whole run. Set INFER_CACHE_DIR to keep it between runs."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("INFER_CACHE_DIR"):
            patch.setenv("INFER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield

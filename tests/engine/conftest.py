import pytest

import infer
from random_models import write_model


@pytest.fixture(scope="session")
def llama_file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "llama.gguf")


@pytest.fixture(scope="session")
def gemma_file(tmp_path_factory):
    """It has pages of two kinds."""
    return write_model(tmp_path_factory.mktemp("models") / "gemma3.gguf", "gemma3")


@pytest.fixture
def model(llama_file):
    with infer.load(llama_file, "cpu") as model:
        yield model

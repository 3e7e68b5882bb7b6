import io
import sys

import pytest
from huggingface_hub import constants

from infer.cli import main
from infer.library import Library
from infer.plugins import Plugins
from results import Result


@pytest.fixture(autouse=True)
def empty_machine(tmp_path, monkeypatch):
    """No models anywhere, and an empty working folder."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("INFER_CONFIG_DIR", str(tmp_path / "config"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def plugins():
    return Plugins()


@pytest.fixture
def library(plugins):
    return Library(plugins)


@pytest.fixture
def run(capsys, monkeypatch, plugins):
    """Runs a command line in this process."""
    monkeypatch.setattr("infer.cli.dispatch.Plugins", lambda: plugins)

    def run(*arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(), "utf-8"))
        return Result(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run

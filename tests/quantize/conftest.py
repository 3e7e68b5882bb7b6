import pytest

from infer.cli import main
from infer.plugins import Plugins
from results import Result


@pytest.fixture(scope="session")
def plugins():
    return Plugins()


@pytest.fixture
def run(capsys):
    return lambda *arguments: Result(main([str(argument) for argument in arguments]), *capsys.readouterr())


@pytest.fixture
def out(tmp_path):
    """In a folder of its own."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "m.gguf"


@pytest.fixture
def quantize(run, out):
    return lambda source, format, *flags: run("quantize", source, out, "--format", format, "--no-kl", "--json", *flags)

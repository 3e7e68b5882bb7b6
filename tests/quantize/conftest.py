import json
from dataclasses import dataclass

import pytest

from infer.cli import main
from infer.plugins import Plugins


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def failed(self, status, *phrases):
        """With one error, last, that has the phrases."""
        last = self.err.splitlines()[-1]
        assert (self.status, self.err.count("error: ")) == (status, 1), self.err
        assert last.startswith("error: ") and all(phrase in last for phrase in phrases), self.err
        return True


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

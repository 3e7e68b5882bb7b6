import io
import json
import os
import sys
import textwrap
from pathlib import Path

import pytest

import infer.model.loading
from infer.cli import main
from results import Result

LLAMA = Path(__file__).parents[1] / "oracle" / "models" / "llama"


@pytest.fixture
def llama():
    return LLAMA


@pytest.fixture
def gguf():
    return LLAMA / "model.gguf"


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command line in this process. `typed` makes stdin a terminal."""

    def run(*arguments, stdin=b"", typed=None):
        stream = io.TextIOWrapper(io.BytesIO(stdin if typed is None else typed.encode()), "utf-8")
        stream.isatty = lambda: typed is not None
        monkeypatch.setattr(sys, "stdin", stream)
        return Result(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def ask(run, gguf):
    return lambda *arguments, **keywords: run("-m", gguf, "--backend", "reference", *arguments, **keywords)


@pytest.fixture
def command(gguf, monkeypatch):
    """The start of a command line for another process, whose streams are buffered as they are for users."""
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    return [sys.executable, "-m", "infer", "-m", str(gguf), "--backend", "reference"]


@pytest.fixture
def endless():
    """Flags that make the model write `x`, which is token 87, for a very long time."""
    return ["--logit-bias", "87=1000", "--context", "100000"]


@pytest.fixture
def spy(monkeypatch):
    """Records the calls of a method, as (self, first argument, keywords)."""

    def spy(owner, name):
        calls, original = [], getattr(owner, name)

        def record(self, first, **keywords):
            calls.append((self, first, keywords))
            return original(self, first, **keywords)

        monkeypatch.setattr(owner, name, record)
        return calls

    return spy


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(infer.model.loading, "load_with", lambda *_: pytest.fail("the model was loaded"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a plugin, given its source."""
    modules = []

    def install(name, source):
        folder = tmp_path / name / f"{name}-1.0.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (folder / "entry_points.txt").write_text(f"[infer]\n{name} = plugin_{name}\n")
        (folder.parent / f"plugin_{name}.py").write_text("from infer import hookimpl\n" + textwrap.dedent(source))
        monkeypatch.syspath_prepend(os.fspath(folder.parent))
        modules.append(f"plugin_{name}")

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def edited(tmp_path):
    """A copy of the Hugging Face folder, in which JSON files are changed: None removes a key, or a whole file."""

    def edited(**changes):
        folder = tmp_path / "edited"
        folder.mkdir()
        for file in (LLAMA / "hf").iterdir():
            if file.stem not in changes:
                (folder / file.name).write_bytes(file.read_bytes())
            elif changes[file.stem] is not None:
                values = json.loads(file.read_bytes()) | changes[file.stem]
                (folder / file.name).write_text(json.dumps({k: v for k, v in values.items() if v is not None}))
        return folder

    return edited

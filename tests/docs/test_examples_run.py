"""Runs each page's examples in order, in one folder, with tiny models under the names that the manual uses."""

import io
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import mock_hub
from adapters import ADAPTERS
from benchmarks.server import serving
from devices import missing, require
from encoder_cases import ENCODERS
from infer.cli import main
from manual import PAGES, blocks_of
from oracle_cases import MODELS, edited_folder, edited_gguf

SLOW = re.compile(r"--backend vulkan|--ray local|admin|infer (matrix|tune)")
NEEDS_A_CLUSTER = "--ray auto"
CONTEXT = 512
"""A model with random weights writes until its context is full."""


def has_examples(page):
    """The tutorials show the packages under `examples`, which have tests of their own."""
    return "plugin" not in page and any(block.language in ("sh", "python") for block in blocks_of(page))


def has_slow_examples(page):
    return any(SLOW.search(block.code) for block in blocks_of(page))


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """The working folder, and a hub on which every repository has the tiny model."""
    model = edited_gguf(MODELS / "qwen3/model.gguf", tmp_path / "model.gguf", {"qwen3.context_length": CONTEXT})
    (tmp_path / "models").mkdir()
    shutil.copy(model, tmp_path / "models/qwen3.gguf")
    for name, source in {"qwen3-vl.gguf": "model.gguf", "mmproj.gguf": "mmproj.gguf", "cat.png": "image.png"}.items():
        shutil.copy(MODELS / "qwen3vl" / source, tmp_path / name)
    shutil.copytree(ENCODERS / "bert/hf", tmp_path / "sentence-transformers/all-MiniLM-L6-v2")
    shutil.copytree(ENCODERS / "bert-reranker/hf", tmp_path / "cross-encoder/ms-marco-MiniLM-L6-v2")
    shutil.copytree(ADAPTERS / "qwen3-tied-head", tmp_path / "my-adapter")
    (tmp_path / "notes.txt").write_text("Buy milk.")
    folder = edited_folder("qwen3", tmp_path / "published", max_position_embeddings=CONTEXT)
    files = {file.name: file.read_bytes() for file in folder.iterdir()} | {"m-Q4_K_M.gguf": model.read_bytes()}
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2}')
    with mock_hub.serving(files, tmp_path, monkeypatch):
        yield


class Reader:
    """Types what a page shows. A server stays up for the examples after it, on a free port."""

    def __init__(self, stack, monkeypatch, capsys):
        self._stack, self._monkeypatch, self._capsys = stack, monkeypatch, capsys
        self._names, self._address = {}, None

    def python(self, code):
        exec(self._with_port(code), self._names)
        assert self._capsys.readouterr().out or "@hookimpl" in code

    def command(self, words):
        if "vulkan" in words:
            require("vulkan")
        match words:
            case ["infer", "serve", *flags]:
                self._address = f"127.0.0.1:{self._stack.enter_context(serving(*flags)).port}"
            case ["infer", *arguments]:
                keyboard = io.TextIOWrapper(io.BytesIO(b"Hello\n"), "utf-8")
                keyboard.isatty = lambda: True
                self._monkeypatch.setattr(sys, "stdin", keyboard)
                status, (out, err) = main(arguments), self._capsys.readouterr()
                assert status == 0 and (out or "-o" in words), f"{words}\n{out}{err}"
            case ["curl", *arguments]:
                curl = shutil.which("curl") or missing("curl is not installed")
                subprocess.run([curl, "--fail", "--noproxy", "*", *map(self._with_port, arguments)], check=True)

    def _with_port(self, text):
        return re.sub(r"(localhost|127\.0\.0\.1):8000", lambda _: self._address, text)


@pytest.mark.parametrize(
    ("page", "is_thorough"),
    [
        *((page, False) for page in PAGES if has_examples(page) and page not in ("docs/backends.md", "docs/ray.md")),
        *(pytest.param(p, True, marks=pytest.mark.thorough) for p in PAGES if has_examples(p) and has_slow_examples(p)),
    ],
)
def test_the_examples_run(page, is_thorough, desk, monkeypatch, capsys):
    with ExitStack() as stack:
        reader = Reader(stack, monkeypatch, capsys)
        for block in blocks_of(page):
            if block.title:
                Path(block.title).write_text(block.code, encoding="utf-8")
            elif block.language == "python":
                reader.python(block.code)
            for words in block.commands:
                if NEEDS_A_CLUSTER not in (line := " ".join(words)) and (is_thorough or not SLOW.search(line)):
                    reader.command(words)

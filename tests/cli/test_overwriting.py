"""No command writes over a file that it reads, under whatever name."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from infer.cli import main
from oracle_cases import MODELS

SHARDS = sorted(MODELS.parents[1].glob("compatibility/samples/model-*-of-00002.gguf"))
WRITERS = {
    "probe": ["probe", "Hi", "-o"],
    "profile": ["profile", "--trace"],
    "batch": ["batch", "requests.jsonl", "-o"],
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, llama, no_loading):
    monkeypatch.chdir(tmp_path)
    for shard in SHARDS:
        shutil.copyfile(shard, shard.name)
    shutil.copytree(llama / "hf", "folder", copy_function=shutil.copyfile)
    Path("requests.jsonl").write_text('"Hi"\n')
    Path("base.toml").write_text("threads = 1\n")
    Path("mine.toml").write_text('extends = "base.toml"\n')


@pytest.fixture
def is_refused(run):
    def is_refused(*arguments, protected):
        before = Path(protected).read_bytes()
        result = run(*arguments, "--backend", "reference")
        return result.failed(2, "never written over") and Path(protected).read_bytes() == before

    return is_refused


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["-m", SHARDS[0].name], SHARDS[0].name),
        (["-m", SHARDS[0].name], SHARDS[1].name),
        (["-m", "folder"], "folder/model.safetensors"),
        (["-m", "folder"], "folder/tokenizer.json"),
        (["-m", "folder", "--preset", "mine.toml"], "base.toml"),
        (["-m", "folder", "--speculate", SHARDS[0].name], SHARDS[1].name),
    ],
)
def test_a_model_its_draft_and_its_presets(is_refused, writer, flags, name):
    assert is_refused(*WRITERS[writer], name, *flags, protected=name)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_text_under_another_name(is_refused, link):
    link("requests.jsonl", "alias")
    for command in ("probe", "batch"):
        flags = ["-m", "folder", "--file", "requests.jsonl", "-o", "folder/../alias"]
        assert is_refused(command, *flags, protected="requests.jsonl")


def test_a_schema_and_the_file_of_unused_results(is_refused):
    Path("out.unused").write_text("{}")
    for output in ("out", "out.unused"):
        flags = ["-m", "folder", "--json-schema", "out.unused"]
        assert is_refused(*WRITERS["batch"], output, *flags, protected="out.unused")


def test_the_file_on_stdin(monkeypatch):
    with open("requests.jsonl") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert main(["probe", "Hi", "-m", "folder", "-o", "requests.jsonl"]) == 2
    assert Path("requests.jsonl").read_text() == '"Hi"\n'


def test_an_image_and_the_tower(is_refused):
    model, tower = (shutil.copyfile(MODELS / "qwen3vl" / name, name) for name in ("model.gguf", "mmproj.gguf"))
    Image.new("RGB", (32, 32)).save("a.png")
    Path("requests.jsonl").write_text('{"messages": [{"content": [{"type": "image", "image": "a.png"}]}]}')
    assert is_refused(*WRITERS["probe"], "a.png", "-m", model, "--image", "a.png", protected="a.png")
    assert is_refused(*WRITERS["batch"], "a.png", "-m", model, protected="a.png")
    assert is_refused(*WRITERS["profile"], tower, "-m", model, protected=tower)


def test_quantize_with_force(is_refused):
    start = ["quantize", "--format", "Q4_0", "--force"]
    os.link(SHARDS[1].name, "alias.gguf")
    assert is_refused(*start, SHARDS[0].name, "alias.gguf", protected="alias.gguf")
    os.rename("folder/model.safetensors", "weights.gguf")
    os.symlink("../weights.gguf", "folder/model.safetensors")
    assert is_refused(*start, "folder", "weights.gguf", protected="weights.gguf")
    Path("out.gguf.sha256").write_text("Some text")
    assert is_refused(*start, "folder", "out.gguf", "--file", "out.gguf.sha256", protected="out.gguf.sha256")


def test_quantize_keeps_the_draft(is_refused):
    shutil.copyfile(MODELS / "llama/model.gguf", "draft.gguf")
    flags = ["--format", "Q4_0", "--force", "--speculate", "draft.gguf"]
    assert is_refused("quantize", "folder", "draft.gguf", *flags, protected="draft.gguf")

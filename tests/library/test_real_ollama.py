"""Against Ollama itself, which `INFER_TEST_OLLAMA` names: its converter's files, and its rendering of templates."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

import infer
from oracle_cases import MODELS, assert_close, description, edited_gguf, expected, images_of

pytestmark = pytest.mark.thorough

RECORDED = json.loads(Path(__file__).with_name("go_templates.json").read_text("utf-8"))
CASES = [
    "llama",
    "gemma2",
    "gemma4",
    "gemma4-moe",
    "qwen35",
    "qwen35-vision",
    "qwen35moe",
    "qwen3next",
]
CASES += ["lfm2", "lfm2moe", "ministral3", "glm-flash"]
"""The oracle's cases whose settings the converter keeps. Of the others it drops some that published models lack."""


class Ollama:
    """A server of its own on loopback, with an empty folder."""

    def __init__(self, program, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.program, self.folder = program, folder
        own = {"HOME": folder, "OLLAMA_MODELS": folder / "models", "OLLAMA_HOST": self.address, "OLLAMA_NO_CLOUD": 1}
        self.environment = os.environ | {name: str(value) for name, value in own.items()}

    def run(self, *arguments):
        return subprocess.run([self.program, *arguments], env=self.environment, capture_output=True, text=True)

    def create(self, name, modelfile):
        (self.folder / "Modelfile").write_text(modelfile, "utf-8")
        done = self.run("create", name, "-f", self.folder / "Modelfile")
        assert done.returncode == 0, done.stderr

    def render(self, name, messages, tools=None, enable_thinking=None):
        body = {"model": name, "messages": messages, "tools": tools, "think": enable_thinking, "stream": False}
        request = json.dumps(body | {"_debug_render_only": True}).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.address}/api/chat", request) as reply:
            return json.load(reply)["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = os.environ.get("INFER_TEST_OLLAMA") or pytest.skip("INFER_TEST_OLLAMA is not set")
    ollama = Ollama(program, tmp_path_factory.mktemp("ollama"))
    with subprocess.Popen([program, "serve"], env=ollama.environment, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and ollama.run("list").returncode:
                time.sleep(0.2)
            yield ollama
        finally:
            process.terminate()


@pytest.fixture
def ollama(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(server.folder / "models"))
    return server


@pytest.mark.parametrize("case", CASES)
def test_a_converted_model_gives_the_logits_and_tokens_of_transformers(case, ollama):
    ollama.create(case, f"FROM {MODELS / case / 'hf'}")
    want = expected(case)
    text = description(case)["prompt"] + " It's 12345,\n\n  naïve."
    with infer.load(case, "reference", preset="exact") as model:
        # The converter rounds the weights to 16 bits.
        assert_close(model.logits(want["input_ids"].tolist(), images_of(case) or None), want["logits"], "default")
        assert model.tokenizer.encode(text) == infer.load_tokenizer(MODELS / case / "hf").encode(text)


@pytest.mark.parametrize("name", RECORDED["templates"])
def test_the_recorded_prompts_are_ollamas(name, ollama, tmp_path):
    keys = {"tokenizer.chat_template": None, "qwen3.context_length": 4096}
    file = edited_gguf(MODELS / "qwen3/model.gguf", tmp_path / "model.gguf", keys)
    ollama.create(name, f'FROM {file}\nTEMPLATE """{RECORDED["templates"][name]}"""')
    wanted = RECORDED["prompts"][name]
    assert {chat: ollama.render(name, **RECORDED["chats"][chat]) for chat in wanted} == wanted

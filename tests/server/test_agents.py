"""The real Codex CLI and Claude Code, each through a tool call and the turn after it, as the manual sets them up.

`make agents` installs both and the templates. The model is scripted, and the server is on loopback.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from infer.engine.sampling import Sampler
from random_models import EOS, Shape, model_metadata, write_model

pytestmark = pytest.mark.thorough

MANUAL = (Path(__file__).parents[2] / "docs" / "agents.md").read_text("utf-8")
NOTE, THOUGHT, ANSWER = "High tide is at 14:07.", "The note will say.", "It is at seven past two."
CONTROLS = ["<|im_start|>", "<|im_end|>", "<|turn>", "<turn|>"]
MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<|channel>"),
    *("<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'),
]


def folder_in(variable):
    if not (folder := os.environ.get(variable)):
        pytest.skip(f"set {variable}, as `make agents` does")
    return Path(folder).absolute()


def qwen_reply(prompt, tool, key, value):
    thought = f"{THOUGHT}\n</think>\n\n" if prompt.endswith("<think>\n") else ""
    call = f"<tool_call>\n<function={tool}>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
    return thought + (ANSWER if NOTE in prompt else f"Let me look.\n\n{call}") + "<|im_end|>"


def gemma_reply(prompt, tool, key, value):
    thought = "" if prompt.endswith("<channel|>") else f"<|channel>thought\n{THOUGHT}\n<channel|>"
    call = f'Let me look.<|tool_call>call:{tool}{{{key}:<|"|>{value}<|"|>}}<tool_call|><|tool_response>'
    return thought + (f"{ANSWER}<turn|>" if NOTE in prompt else call)


FAMILIES = {"qwen3_5_think": qwen_reply, "qwen3_8": qwen_reply, "gemma4": gemma_reply}


@pytest.fixture(params=FAMILIES)
def scripted(request, serve, tmp_path, monkeypatch):
    """`scripted(tool, key, value)` gives a server whose model makes that call and then answers, and its prompts."""
    template = (folder_in("INFER_TEST_CHAT_TEMPLATES") / f"{request.param}.jinja").read_text("utf-8")
    usual = model_metadata("gemma3")
    metadata = {
        "tokenizer.chat_template": template,
        "tokenizer.ggml.tokens": usual["tokenizer.ggml.tokens"] + CONTROLS + MARKERS,
        "tokenizer.ggml.token_type": usual["tokenizer.ggml.token_type"] + [3] * len(CONTROLS) + [4] * len(MARKERS),
    }
    shape = Shape(layers=1, context=131072)  # Its one layer has a window, so a long prompt costs little.
    server = serve(write_model(tmp_path / "model.gguf", "gemma3", shape, metadata=metadata))
    tokenizer, prompts, start = server.model.tokenizer, [], Sampler.__init__

    def script(*call):
        def started(sampler, options, prompt):
            start(sampler, options, prompt)
            prompts.append(tokenizer.decode(prompt))
            sampler.script = iter(tokenizer.encode(FAMILIES[request.param](prompts[-1], *call)))

        monkeypatch.setattr(Sampler, "__init__", started)
        monkeypatch.setattr(Sampler, "pick", lambda sampler, *_: next(sampler.script, EOS))
        return server, prompts

    return script


def from_the_manual(start, server):
    (block,) = re.findall(rf"```\w+\n({re.escape(start)}.*?)```", MANUAL, re.DOTALL)
    return block.replace("http://127.0.0.1:8000", server.url).replace("65536", str(server.model.context))


def run(command, home, **variables):
    (work := home / "work").mkdir()
    (work / "note.txt").write_text(NOTE)
    path = f"{folder_in('INFER_TEST_AGENTS')}{os.pathsep}{os.environ['PATH']}"
    environment = {"HOME": str(home), "PATH": path, **variables}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 180}
    done = subprocess.run(command, cwd=work, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_turns(server, prompts):
    first, second = prompts
    assert "When is high tide?" in first and NOTE not in first
    assert "Let me look." in second and NOTE in second
    assert (THOUGHT in second) == (not first.endswith("<channel|>"))
    assert server.metric("infer_requests_total", status="400") == 0
    assert len(os.path.commonprefix(prompts)) > len(first) - 40  # noqa: RUF071


def test_codex_reads_a_file_and_answers(scripted, tmp_path):
    server, prompts = scripted("exec_command", "cmd", "cat note.txt")
    (tmp_path / ".codex").mkdir()
    offline = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"
    (tmp_path / ".codex" / "config.toml").write_text(offline + from_the_manual("model = ", server))
    # Codex's own sandbox cannot start inside a container, and the one command is the script's.
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", "When is high tide?"]
    assert run(command, tmp_path).strip() == ANSWER
    check_turns(server, prompts)


def test_claude_code_reads_a_file_and_answers(scripted, tmp_path):
    server, prompts = scripted("Read", "file_path", tmp_path / "work" / "note.txt")
    variables = dict(re.findall(r"export (\w+)=(\S+)", from_the_manual("export ANTHROPIC", server)))
    result = json.loads(run(["claude", "-p", "When is high tide?", "--output-format", "json"], tmp_path, **variables))
    assert (result["result"], result["is_error"], result["num_turns"]) == (ANSWER, False, 2)
    check_turns(server, prompts)
